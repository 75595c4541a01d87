"""cloudpickle copies a model class of `__main__` whole, with our wrapper of its calls."""

import subprocess
import sys

from rig import run_job


def test_a_copy_loads_and_runs_without_rankwatch(tmp_path):
    script = """
        import pickle, sys
        import cloudpickle
        from torch.nn.utils import clip_grad_norm_
        from rig.training import *

        class OfTheScript(Net):
            pass

        model = OfTheScript()
        train_step(model, torch.optim.SGD(model.parameters(), lr=0.01), *batch(0))
        sent = cloudpickle.dumps((model, clip_grad_norm_, torch.autograd.backward))
        ours = {name: module for name, module in sys.modules.items() if name.startswith("rankwatch")}
        sys.modules.update(dict.fromkeys(ours))
        copy = pickle.loads(sent)[0]
        sys.modules.update(ours)
        finish(wrapped=b"patching.py" in sent, same=torch.equal(copy(batch(1)[0]), model(batch(1)[0])))
    """
    assert run_job(tmp_path, script).result() == {"wrapped": True, "same": True}


def test_what_a_copy_made_under_commit_f0dc508_asks_for_is_there():
    """Such a pickle holds bytecode, which one version of Python can run, so these are only its references."""
    script = r"""
import pickle
observer = pickle.loads(b"crankwatch.patching\n_observe_nothing\n.")
guard = pickle.loads(b"ccloudpickle.cloudpickle\nsubimport\n(Vrankwatch.guard\ntR.")
assert observer(1, a=2) is None and guard.disabled == {} and guard.fail and guard.guarded
"""
    subprocess.run([sys.executable, "-c", script], check=True)
