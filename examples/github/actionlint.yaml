# Goes into .github/, to tell actionlint of the runner's label.
self-hosted-runner:
  labels: [mi300]
