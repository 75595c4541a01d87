"""Runs the tasks that come on stdin, each a line of JSON, and answers each with a line on stdout."""

import json
import os
import sys
import traceback


def main() -> None:
    # Whatever a library prints goes to stderr.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from rankwatch_agent.children.selftest.tasks import Tasks

    tasks = Tasks()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(tasks, name)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
