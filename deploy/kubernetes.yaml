# All that hutch needs in a namespace of its own:  kubectl apply --namespace hutch --filename kubernetes.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: hutch}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: hutch}
rules:
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims]
    verbs: [create, get, list, delete]
  # A WebSocket opens with a GET, for which Kubernetes 1.35 and later ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  # To say why a Pod does not start, and to know that a node or a volume is on its way.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # To see that the policy below is there, and that no other undoes it.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: hutch}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hutch}
subjects: [{kind: ServiceAccount, name: hutch}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: hutch-deny-all}
spec:
  podSelector: {matchLabels: {hutch.network: none}}
  policyTypes: [Ingress, Egress]
---
# The probe runs none of an agent's code. It shows that the API server can be reached without the policy above.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: hutch-probe}
spec:
  podSelector: {matchLabels: {hutch.network: probe}}
  policyTypes: [Egress]
  egress: [{}]
