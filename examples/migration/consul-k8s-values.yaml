# Add these to the values of your consul-k8s release.
connectInject:
  namespaceSelector: |
    matchExpressions:
      - {key: moorline.dev/injector, operator: NotIn, values: [moorline]}
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, local-path-storage, openebs, gmp-system, gke-managed-cim]}
  # No pod may hold the names under which Moorline keeps its address index and its verdicts.
  # consul-k8s pastes this into a shell script, so the quotes are part of it.
  aclBindingRuleSelector: >-
    'serviceaccount.name!=default and serviceaccount.name not matches `(?i)^moorline-`'
