#!/bin/bash
# Runs on the runner before each job, and admits only the release workflow as the default branch has it.
# A pull request can edit a workflow to ask for this runner, so the workflows alone cannot keep it out.

case "${GITHUB_EVENT_NAME:-}" in
  push | schedule | workflow_dispatch)
    if [[ -n "${KERNELGATE_WORKFLOW:-}" && "${GITHUB_WORKFLOW_REF:-}" == "$KERNELGATE_WORKFLOW" ]]; then
      exit 0
    fi
    ;;
esac

echo "Refused: this runner serves only ${KERNELGATE_WORKFLOW:-the workflow in KERNELGATE_WORKFLOW}." >&2
# After a hook that merely fails, steps marked `if: always()` still run. So end the job's worker process.
kill -KILL "$PPID"
exit 1
