"""Config files and launch scripts, as people save them."""

import contextlib
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.environment.code import git_state
from rankwatch.environment.system import system
from rankwatch_agent.analysis.diff.explain import explain, open_side
from rankwatch_agent.analysis.snapshot.files import read_snapshot, written_sections
from rankwatch_agent.analysis.snapshot.shell import ShellScript
from rankwatch_agent.errors import CommandError

FORMS = {
    "a.yaml": "# rates\ntrain:\n  lr: 1e-3  # peak\n  'bs': \"32\"\nname: !env my run\n",
    "a.JSON": '{\n // rates\n "lr": 0.001, /* peak */ "batch_size": 32,\n "name": "my run",\n}\n',
    "a.toml": "name = 'my run'\n[optimizer]\nlr = 1e-3 # peak\n[data]\nbatch_size = 32\n",
    "a.py": "import x\nlr: float = 1e-3\nname = 'my run'\np.add_argument('-b', '--batch-size', default=32)\n",
    "plain.sh": "#!/bin/bash\n# it's a comment\n"
    "python train.py \\\n  --lr=1e-3 \\  \n  --bs 32 --name 'my run' > log 2>&1\n",
    "variables.sh": 'LR=${UNSET_LR:-1e-3}\nARGS="--lr $LR \\\n --bs 32"\n'
    "torchrun train.py $ARGS --name my\\ run | tee -a x\n",
    "arrays.sh": 'A=(\n --lr 1e-3 # peak\n --name "my run"\n)\nA+=(--bs 32)\n'
    'set -eu; mkdir -p x\npython3 t.py "${A[@]}"\n',
    "slurm.sh": "pip install -U deepspeed -q\n"
    "export CMD=\"python t.py \\\n --lr 1e-3 --bs 32 --name 'my run'\"\n"
    'srun bash -c "$CMD"\n',
    "hydra.sh": "cat <<EOF\ndon't --lr 5\nEOF\n"
    "if [ -f x ]; then\n python t.py optim.lr=.001 +bs=32 name='my run'\nfi\n",
}


@pytest.mark.parametrize(
    "saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["unix", "windows"]
)
@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_like_the_clean_one(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved(FORMS[name]).encode())
    (tmp_path / "clean.json").write_text('{"lr": 0.001, "bs": 32, "name": "my run"}')
    (tmp_path / "other.json").write_text('{"lr": 0.002, "bs": 33, "name": "run"}')

    def differing(other):
        return [
            each.name for each in explain(open_side(tmp_path / name), open_side(tmp_path / other)).differences
        ]

    assert differing("clean.json") == []
    assert sorted(differing("other.json")) == ["batch_size", "learning_rate", "name"]


@pytest.mark.parametrize("name", FORMS)
def test_an_empty_file_sets_nothing(tmp_path, name):
    (tmp_path / name).write_text(FORMS[name])
    (empty := tmp_path / f"empty-{name}").write_text("\n")

    differences = explain(open_side(tmp_path / name), open_side(empty)).differences

    assert {each.name: each.b for each in differences}["learning_rate"] is None


def test_a_cluster_launch_script():
    script = """#!/bin/bash
#SBATCH --nodes=4  # for now
export NCCL_ALGO=Ring CUDA_DEVICE_MAX_CONNECTIONS=1
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
TOTAL=$((8 * 4))
URL='http://x/#top'
[[ -z $1 || $2 -gt 1 ]] && exit
echo "starting python --lr 9"
OMP_NUM_THREADS=4 srun -l python -u -m torch.distributed.run --nproc_per_node 8 --master_addr "$HEAD" \\
    --standalone pretrain.py --bf16 --split 9 1 --shift -0.5 --tag '$literal' --note "$(date +"%F %T")"
"""
    assert ShellScript(script).settings == {
        "slurm.nodes": "4",
        "NCCL_ALGO": "Ring",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "OMP_NUM_THREADS": "4",
        "TOTAL": "$((8 * 4))",
        "URL": "http://x/#top",
        "l": True,
        "u": True,
        "m": "torch.distributed.run",
        "nproc_per_node": "8",
        "master_addr": '$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)',
        "standalone": True,
        "bf16": True,
        "split": ["9", "1"],
        "shift": "-0.5",
        "tag": "$literal",
        "note": '$(date +"%F %T")',
    }


@pytest.mark.parametrize("secret", ["-Zq7hunter2", "Zq7hunter2=="])
def test_a_secret_that_looks_like_a_setting_is_still_its_flags_value(tmp_path, secret):
    (tmp_path / "go.sh").write_text(f"python t.py --password {secret} --use-auth-token -v")
    found = written_sections([tmp_path / "go.sh"])
    assert found["arguments"] == {"password": "***", "use-auth-token": True, "v": True}


def test_a_script_brings_its_config_but_not_its_data_or_output(tmp_path):
    for name in ("ds.json", "train.json", "out.yaml"):
        (tmp_path / name).write_text('{"a": 1}')
    (tmp_path / "go.sh").write_text("deepspeed t.py --deepspeed ds.json --data train.json --output out.yaml")

    found = written_sections([tmp_path / "go.sh"])

    assert found["file ds.json"] == {"a": 1}
    assert found["arguments"] == {"data": "train.json", "output": "out.yaml"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.sh", b"x=1\npython t.py --name 'open\n", "line 2: a quote"),
        ("a.sh", b"A=(--lr 1\n", "never closed"),
        ("a.sh", b"a=xxxxxxxx\n" + b'a="$a$a"\n' * 64, "4 MiB"),
        ("a.yaml", b"a: 1\n\tb: 2\n", "line 2"),
        ("a.yaml", "a: 1".encode("utf-16"), "UTF-8"),
        ("a.yaml", b"a: " + b"[" * 600, "nested too deeply"),
        ("a.yaml", b"a: !!bool maybe", "does not fit"),
        ("a.json", b'{"a": 1\n"b": 2}', "line 2"),
        ("a.json", b" " * (2 << 20), "1 MiB"),
        ("a.py", b"def (", "line 1"),
        ("a.docx", b"", "expected a run, or a YAML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CommandError, match=f"{name}.*{cause}"):
        written_sections([tmp_path / name])


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"'\"\\$(){}[]#=;&|<>` \n@:-", "a", "a=", "python ", "--x", "$a", "<<E", "E"]))
)
def test_any_shell_text_is_read_or_refused(pieces):
    with contextlib.suppress(ValueError):
        assert all(isinstance(name, str) for name in ShellScript("".join(pieces)).settings)


@pytest.mark.parametrize(
    "unit", ["$(", "${", '"$(', "a=(", "`", "'\"", "\\\n", "#SBATCH  ", "$(a(b)", "a+=x\n"]
)
def test_repetitive_shell_text_does_not_stall(unit):
    """Quadratic work on this much text would run into the suite's timeout."""
    with contextlib.suppress(ValueError):
        assert len(ShellScript(unit * (200_000 // len(unit))).settings) <= 1


def test_a_snapshot_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "s.json").write_text('{"rankwatch_snapshot": 2, "sections": []}')
    with pytest.raises(CommandError, match="upgrade rankwatch"):
        read_snapshot(tmp_path / "s.json")


def test_git_state_names_uncommitted_files_and_writes_nothing(tmp_path):
    (tmp_path / "my model.py").write_text("a")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m Start"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    clean = git_state(tmp_path)
    (tmp_path / "my model.py").write_text("b")
    index = (tmp_path / ".git/index").stat().st_mtime_ns

    changed = git_state(tmp_path)

    assert len(clean["commit"]) == 40
    assert changed.keys() - clean.keys() == {"uncommitted.my model.py"}
    assert (tmp_path / ".git/index").stat().st_mtime_ns == index


def test_the_driver_and_gpus_come_from_the_drivers_files(tmp_path):
    folder = tmp_path / "proc/driver/nvidia"
    for address in ("0000:01:00.0", "0000:02:00.0"):
        (folder / "gpus" / address).mkdir(parents=True)
        (folder / "gpus" / address / "information").write_text(
            "Model: \t\t NVIDIA H100 80GB HBM3\nIRQ: \t 1\n"
        )
    (folder / "version").write_text(
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.54.15  Release\n"
    )

    found = system(tmp_path)

    assert (found["driver"], found["gpu"], found["gpus"]) == ("550.54.15", "NVIDIA H100 80GB HBM3", 2)


def differences_between(tmp_path, suffix, text, values):
    for value in values:
        (tmp_path / f"{value}{suffix}").write_text(text.replace("@@", value))
    return explain(*(open_side(tmp_path / f"{value}{suffix}") for value in values)).differences


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".py", "@dataclass\nclass TrainConfig:\n    lr: float = @@"),
        (".py", "class Args:\n    lr: float = field(default=@@, metadata={})"),
        (".py", "class Config:\n    def __init__(self):\n        self.lr = @@"),
        (".py", "def get_config():\n    config = ConfigDict()\n    config.lr = @@\n    return config"),
        (".py", "def get_config():\n    return {'lr': @@}"),
        (".py", "base = 1\nlr = base * @@ * 8 / 2**3"),
        (".py", "cfg['lr'] = @@"),
        (".py", "def main():\n    torch.optim.AdamW(model.parameters(), lr=@@)"),
        (".py", "args = TrainingArguments(learning_rate=@@)"),
        (".sh", "swift sft --learning_rate @@"),
        (".sh", "python a.py --lr @@\npython b.py --lr 9"),
        (".sh", "python a.py --lr @@ && axolotl train --lr 9"),
    ],
)
def test_a_rate_is_found_wherever_it_is_written(tmp_path, suffix, text):
    (found,) = differences_between(tmp_path, suffix, text, ("5", "6"))

    assert (found.name.removeprefix("command1."), float(found.a), float(found.b)) == ("learning_rate", 5, 6)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".py", "lr = scale(@@)"),
        (".py", "lr = 9 ** 9 ** 9 + @@"),
        (".py", "if big:\n    lr = @@"),
        (".py", "Adam(a, lr=@@)\nAdam(b, lr=1)"),
        (".sh", "for lr in 1 @@; do python t.py --lr $lr; done"),
        (".sh", "export LR=@@\necho $LR\npython t.py"),
        (".sh", "if x; then LR=@@; else LR=1; fi\npython t.py --lr $LR"),
        (".sh", "cat > c.yaml <<EOF\nlr: @@\nEOF"),
        (".sh", "python train@@.py"),
        (".sh", "set -- --lr @@\npython t.py $*"),
        (".sh", "echo --lr @@ | xargs python t.py"),
        (".sh", "echo $(python t.py --lr @@)"),
        (".py", "c = dict(**f(@@), **g())"),
        (".sh", "python t.py --set a@@ --set b"),
        (".yaml", "optimizer: !new:optim.Kind@@\n  lr: 1"),
        (".json", '{"kind@@": {}}'),
        (".yaml", "text: " + "x" * 9000 + "@@"),
    ],
    ids=lambda value: value[:30],
)
def test_text_that_differs_and_gave_no_setting_is_a_difference(tmp_path, suffix, text):
    (found,) = differences_between(tmp_path, suffix, text, ("5", "6"))

    assert found.name == "text not understood"


@pytest.mark.parametrize(
    ("suffix", "text"),
    [(".py", "'Try @@'\nlr = f(1)  # @@\nlogin(token='@@')"), (".sh", "# @@\necho @@\npython t.py > @@.log")],
)
def test_comments_messages_and_secrets_are_no_difference(tmp_path, suffix, text):
    assert differences_between(tmp_path, suffix, text, ("5", "6")) == []


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("@@", ("f(a, lr=1)\nf(b)", "f(a)\nf(b, lr=1)")),
        ("Linear(1, @@)", ("2", "2, bias=False")),
        ("if x:\n    a()\n@@()", ("b", "    b")),
        ("wandb.config.lr = @@", ("1", "2")),
    ],
)
def test_python_that_does_something_else_is_a_difference(tmp_path, text, values):
    assert len(differences_between(tmp_path, ".py", text, values)) == 1
