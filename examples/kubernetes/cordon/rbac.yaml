# Lets pods with `serviceAccountName: rankwatch` run cordon.py. See docs/fleet.md.
# The right to patch covers every field of every node, so keep this account's token out of the trainer.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rankwatch
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rankwatch-cordon
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rankwatch-cordon
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rankwatch-cordon}
subjects:
  - {kind: ServiceAccount, name: rankwatch, namespace: default}
