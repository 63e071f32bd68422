# One agent for each task, each in its own Firecracker microVM. Nothing is applied: each job
# uploads its patch and its report for review. Replace OWNER with the owner of your copy of AWF.
name: Agent fleet

on: workflow_dispatch

permissions:
  contents: read

jobs:
  agent:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      max-parallel: 8
      matrix:
        include:
          - { name: tests, task: Add tests for the least tested module }
          - { name: docs, task: Fix whatever the README gets wrong }
          - { name: lints, task: Fix the linter's warnings }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: OWNER/awf@v0.1.0
        with:
          runtime: firecracker
      - run: npm install --global @anthropic-ai/claude-code
      - name: Run the agent
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          TASK: ${{ matrix.task }}
        run: >-
          awf --container-runtime firecracker --firecracker-memory-mib 4096
          --copy-back review --agent-timeout 30 --max-ai-credits 500
          -- claude --dangerously-skip-permissions -p "$TASK"
      - name: Collect the report and the patch
        if: ${{ !cancelled() }}
        run: |
          mkdir "$RUNNER_TEMP/result"
          awf report --output "$RUNNER_TEMP/result/report.html"
          if awf runs --json | jq -e '.[0].unapplied > 0'; then
            awf diff >"$RUNNER_TEMP/result/changes.patch"
          fi
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.name }}
          path: ${{ runner.temp }}/result
