# Add these to the values of a consul-k8s release that stays. No namespace has this label, so it injects no pod.
connectInject:
  namespaceSelector: |
    matchLabels: {moorline.dev/injector: nobody}
