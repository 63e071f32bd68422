# One agent for each line of the task list, each in its own Firecracker microVM. Each leaves its
# patch and its report on the claim `awf-results`. The key is in the secret `awf-keys`.
# Replace the image (see Containerfile) and the repository.
apiVersion: v1
kind: ConfigMap
metadata:
  name: awf-tasks
data:
  tasks: |
    Add tests for the least tested module
    Fix whatever the README gets wrong
    Fix the linter's warnings
---
apiVersion: batch/v1
kind: Job
metadata:
  name: awf-agents
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A second attempt would spend the budget again.
  backoffLimitPerIndex: 0
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A label of your own, on nodes that have /dev/kvm.
      nodeSelector:
        example.com/kvm: "true"
      containers:
        - name: agent
          image: registry.example.com/awf-agent:0.1.0
          # AWF needs this for /dev/kvm, namespaces and cgroups. The agent is inside the VM.
          securityContext:
            privileged: true
          workingDir: /work
          command: [bash, -euc]
          args:
            - |
              awf setup firecracker --bundle /opt/awf-bundle
              git clone --depth 1 "$REPOSITORY" repository
              cd repository
              task=$(sed -n "$((JOB_COMPLETION_INDEX + 1))p" /etc/awf-tasks/tasks)
              result=/results/$HOSTNAME
              status=0
              awf --container-runtime firecracker --firecracker-memory-mib 3072 \
                --copy-back review --agent-timeout 30 --max-ai-credits 500 \
                -- claude --dangerously-skip-permissions -p "$task" || status=$?
              awf report --output "$result.html"
              if awf runs --json | jq -e '.[0].unapplied > 0'; then awf diff >"$result.patch"; fi
              exit "$status"
          env:
            - name: REPOSITORY
              value: https://git.example.com/OWNER/project.git
            # Run records need a real file system, which a container's root is not.
            - name: XDG_STATE_HOME
              value: /work/state
            - name: ANTHROPIC_API_KEY
              valueFrom:
                secretKeyRef: { name: awf-keys, key: anthropic }
          resources:
            requests: { cpu: "2", memory: 4Gi, ephemeral-storage: 10Gi }
            limits: { memory: 4Gi }
          volumeMounts:
            - { name: work, mountPath: /work }
            - { name: tasks, mountPath: /etc/awf-tasks, readOnly: true }
            - { name: results, mountPath: /results }
      volumes:
        - name: work
          emptyDir: {}
        - name: tasks
          configMap: { name: awf-tasks }
        - name: results
          persistentVolumeClaim: { claimName: awf-results }
