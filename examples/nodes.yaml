# An inventory for `gputop plan MODEL --inventory examples/nodes.yaml`. docs/reference/plan.md explains the keys.
network_gbits: 100
nodes:
  - gpu: h100-sxm5-80gb
    gpus: 8
    node_price: 28
  - gpu: a100-sxm4-80gb
    gpus: 8
    count: 2
    price: 1.8
  - gpu: rtx-a6000
    gpus: 4
    count: 2
    price: 0.55
    link: bridge
    network_gbits: 25
