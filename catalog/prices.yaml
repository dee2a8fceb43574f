# US dollars for one GPU for one hour, without storage, traffic or tax. docs/reference/config.md credits the sources.

b300:
  - {provider: RunPod, tier: community, usd_per_hour: 6.94, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Hyperstack, tier: on-demand, usd_per_hour: 7.4, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Crusoe, tier: on-demand, usd_per_hour: 8.96, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Nebius, tier: on-demand, usd_per_hour: 9.5, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 10.49, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Oracle Cloud, tier: on-demand, usd_per_hour: 15, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: AWS, tier: on-demand, usd_per_hour: 17.802, date: 2026-11-28, source: ewyluda/gpu-price-index (p6-b300.48xlarge)}
  - {provider: CoreWeave, tier: spot, usd_per_hour: 4.48, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}

b200:
  - {provider: RunPod, tier: community, usd_per_hour: 5.98, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Vast.ai, tier: community, usd_per_hour: 9.2194, date: 2026-11-28, source: ewyluda/gpu-price-index (median offer)}
  - {provider: Hyperstack, tier: on-demand, usd_per_hour: 6, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Lambda, tier: on-demand, usd_per_hour: 7.99, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Nebius, tier: on-demand, usd_per_hour: 8.5, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: CoreWeave, tier: on-demand, usd_per_hour: 8.6, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 8.99, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: DataCrunch, tier: on-demand, usd_per_hour: 9.51, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (4 GPUs)}
  - {provider: Oracle Cloud, tier: on-demand, usd_per_hour: 14, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: AWS, tier: on-demand, usd_per_hour: 14.2416, date: 2026-11-28, source: ewyluda/gpu-price-index (p6-b200.48xlarge)}
  - {provider: CoreWeave, tier: spot, usd_per_hour: 4.2637, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: DataCrunch, tier: spot, usd_per_hour: 4.75, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (8 GPUs)}
  - {provider: Google Cloud, tier: spot, usd_per_hour: 5.4496, date: 2026-11-28, source: ewyluda/gpu-price-index (a4-highgpu-8g)}

rtx-pro-6000:
  - {provider: Vast.ai, tier: community, usd_per_hour: 1.21, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-pro-6000-server:
  - {provider: Vast.ai, tier: community, usd_per_hour: 1.47, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: AWS, tier: on-demand, usd_per_hour: 3.3631, date: 2026-07-20, source: aws/karpenter-provider-aws (g7e.2xlarge)}

rtx-pro-6000-max-q:
  - {provider: Vast.ai, tier: community, usd_per_hour: 1, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-pro-5000:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.4674, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.82, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.96, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-pro-4500:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.3469, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.72, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-pro-4000:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.2407, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.57, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

h200-sxm-141gb:
  - {provider: RunPod, tier: community, usd_per_hour: 3.59, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Vast.ai, tier: community, usd_per_hour: 5.0674, date: 2026-11-28, source: ewyluda/gpu-price-index (median offer)}
  - {provider: Hyperstack, tier: on-demand, usd_per_hour: 3.99, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Crusoe, tier: on-demand, usd_per_hour: 4.29, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: DigitalOcean, tier: on-demand, usd_per_hour: 4.47, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 5.29, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Nebius, tier: on-demand, usd_per_hour: 5.4, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: CoreWeave, tier: on-demand, usd_per_hour: 6.305, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: DataCrunch, tier: on-demand, usd_per_hour: 6.701, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: AWS, tier: on-demand, usd_per_hour: 7.912, date: 2026-11-28, source: ewyluda/gpu-price-index (p5en.48xlarge)}
  - {provider: Oracle Cloud, tier: on-demand, usd_per_hour: 10, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: Google Cloud, tier: on-demand, usd_per_hour: 10.6009, date: 2026-11-28, source: ewyluda/gpu-price-index (a3-ultragpu-8g)}
  - {provider: CoreWeave, tier: spot, usd_per_hour: 2.6162, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: DataCrunch, tier: spot, usd_per_hour: 3.351, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Google Cloud, tier: spot, usd_per_hour: 6.3589, date: 2026-11-28, source: ewyluda/gpu-price-index (a3-ultragpu-8g)}

h200-nvl-141gb:
  - {provider: Vast.ai, tier: community, usd_per_hour: 3.87, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 3.79, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

h100-sxm5-80gb:
  - {provider: Vast.ai, tier: community, usd_per_hour: 1.7889, date: 2026-11-28, source: ewyluda/gpu-price-index (median offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 2.69, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Hyperstack, tier: on-demand, usd_per_hour: 3.2, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Crusoe, tier: on-demand, usd_per_hour: 3.9, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 4.39, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: DigitalOcean, tier: on-demand, usd_per_hour: 4.41, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Nebius, tier: on-demand, usd_per_hour: 4.5, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Lambda, tier: on-demand, usd_per_hour: 4.89, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: DataCrunch, tier: on-demand, usd_per_hour: 5.24, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (2 GPUs)}
  - {provider: CoreWeave, tier: on-demand, usd_per_hour: 6.155, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: AWS, tier: on-demand, usd_per_hour: 6.88, date: 2026-11-28, source: ewyluda/gpu-price-index (p5.4xlarge)}
  - {provider: Oracle Cloud, tier: on-demand, usd_per_hour: 10, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: Google Cloud, tier: on-demand, usd_per_hour: 11.0613, date: 2026-11-28, source: ewyluda/gpu-price-index (a3-highgpu-8g)}
  - {provider: CoreWeave, tier: spot, usd_per_hour: 2.4638, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: DataCrunch, tier: spot, usd_per_hour: 2.62, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (4 GPUs)}
  - {provider: Google Cloud, tier: spot, usd_per_hour: 6.5876, date: 2026-11-28, source: ewyluda/gpu-price-index (a3-highgpu-8g)}

h100-nvl-94gb:
  - {provider: RunPod, tier: community, usd_per_hour: 2.59, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Vast.ai, tier: community, usd_per_hour: 3.42, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 3.19, date: 2026-11-28, source: ewyluda/gpu-price-index}

h100-pcie-80gb:
  - {provider: RunPod, tier: community, usd_per_hour: 1.99, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Vast.ai, tier: community, usd_per_hour: 2.54, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: Hyperstack, tier: on-demand, usd_per_hour: 2.5, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 2.89, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Lambda, tier: on-demand, usd_per_hour: 3.79, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Hyperstack, tier: spot, usd_per_hour: 2, date: 2026-11-28, source: ewyluda/gpu-price-index}

l40s:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.7544, date: 2026-11-28, source: ewyluda/gpu-price-index (median offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.79, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 1.09, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Crusoe, tier: on-demand, usd_per_hour: 1.5, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: DigitalOcean, tier: on-demand, usd_per_hour: 1.57, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: AWS, tier: on-demand, usd_per_hour: 1.861, date: 2026-11-28, source: ewyluda/gpu-price-index (g6e.xlarge)}
  - {provider: DataCrunch, tier: on-demand, usd_per_hour: 2.02, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (8 GPUs)}
  - {provider: CoreWeave, tier: on-demand, usd_per_hour: 2.25, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: Oracle Cloud, tier: on-demand, usd_per_hour: 3.5, date: 2026-11-28, source: ewyluda/gpu-price-index (4 GPUs)}
  - {provider: CoreWeave, tier: spot, usd_per_hour: 0.985, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: DataCrunch, tier: spot, usd_per_hour: 1.009, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

l40:
  - {provider: RunPod, tier: community, usd_per_hour: 0.69, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.82, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

l4:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.2522, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.69, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: AWS, tier: on-demand, usd_per_hour: 0.8048, date: 2026-07-20, source: aws/karpenter-provider-aws (g6.xlarge)}

rtx-6000-ada:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.5926, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.74, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 1.09, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: DigitalOcean, tier: on-demand, usd_per_hour: 1.57, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: DataCrunch, tier: on-demand, usd_per_hour: 1.606, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: DataCrunch, tier: spot, usd_per_hour: 0.803, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-5000-ada:
  - {provider: RunPod, tier: community, usd_per_hour: 0.49, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-4000-ada:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1756, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.2, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.28, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Akamai, tier: on-demand, usd_per_hour: 0.52, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: DigitalOcean, tier: on-demand, usd_per_hour: 0.76, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

a100-sxm4-80gb:
  - {provider: Vast.ai, tier: community, usd_per_hour: 1.176, date: 2026-11-28, source: ewyluda/gpu-price-index (median offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 1.39, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Hyperstack, tier: on-demand, usd_per_hour: 1.6, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 2.19, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Crusoe, tier: on-demand, usd_per_hour: 2.3, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: DataCrunch, tier: on-demand, usd_per_hour: 2.39, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: CoreWeave, tier: on-demand, usd_per_hour: 2.7, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: Lambda, tier: on-demand, usd_per_hour: 3.19, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: AWS, tier: on-demand, usd_per_hour: 3.4309, date: 2026-11-28, source: ewyluda/gpu-price-index (p4de.24xlarge)}
  - {provider: Oracle Cloud, tier: on-demand, usd_per_hour: 4, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: Azure, tier: on-demand, usd_per_hour: 4.0963, date: 2026-11-28, source: ewyluda/gpu-price-index (ND96amsr_A100_v4)}
  - {provider: Google Cloud, tier: on-demand, usd_per_hour: 5.0688, date: 2026-11-28, source: ewyluda/gpu-price-index (a2-ultragpu-1g)}
  - {provider: DataCrunch, tier: spot, usd_per_hour: 1.193, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: CoreWeave, tier: spot, usd_per_hour: 1.2063, date: 2026-11-28, source: ewyluda/gpu-price-index (8 GPUs)}
  - {provider: Google Cloud, tier: spot, usd_per_hour: 3.0411, date: 2026-11-28, source: ewyluda/gpu-price-index (a2-ultragpu-1g)}

a100-sxm4-40gb:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.4281, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 1, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: DataCrunch, tier: on-demand, usd_per_hour: 1.699, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Lambda, tier: on-demand, usd_per_hour: 1.99, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: AWS, tier: on-demand, usd_per_hour: 2.7447, date: 2026-11-28, source: ewyluda/gpu-price-index (p4d.24xlarge)}
  - {provider: Azure, tier: on-demand, usd_per_hour: 3.3996, date: 2026-11-28, source: ewyluda/gpu-price-index (ND96asr_v4)}
  - {provider: Google Cloud, tier: on-demand, usd_per_hour: 3.6734, date: 2026-11-28, source: ewyluda/gpu-price-index (a2-highgpu-1g)}
  - {provider: DataCrunch, tier: spot, usd_per_hour: 0.8495, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Google Cloud, tier: spot, usd_per_hour: 2.204, date: 2026-11-28, source: ewyluda/gpu-price-index (a2-highgpu-1g)}

a100-pcie-80gb:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.8678, date: 2026-11-28, source: ewyluda/gpu-price-index (median offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 1.19, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Hyperstack, tier: on-demand, usd_per_hour: 1.35, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Crusoe, tier: on-demand, usd_per_hour: 2, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 2.09, date: 2026-11-28, source: ewyluda/gpu-price-index}
  - {provider: Azure, tier: on-demand, usd_per_hour: 3.673, date: 2026-11-28, source: ewyluda/gpu-price-index (NC24ads_A100_v4)}
  - {provider: Hyperstack, tier: spot, usd_per_hour: 1.08, date: 2026-11-28, source: ewyluda/gpu-price-index}

a100-pcie-40gb:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.403, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: Lambda, tier: on-demand, usd_per_hour: 1.99, date: 2026-11-28, source: ewyluda/gpu-price-index}

a40:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.404, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

a10:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.2427, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: Lambda, tier: on-demand, usd_per_hour: 1.29, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

a10g:
  - {provider: AWS, tier: on-demand, usd_per_hour: 1.006, date: 2026-07-20, source: aws/karpenter-provider-aws (g5.xlarge)}

rtx-a6000:
  - {provider: RunPod, tier: community, usd_per_hour: 0.33, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.402, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.69, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: DataCrunch, tier: on-demand, usd_per_hour: 0.888, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Lambda, tier: on-demand, usd_per_hour: 1.09, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: DataCrunch, tier: spot, usd_per_hour: 0.444, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-a5000:
  - {provider: RunPod, tier: community, usd_per_hour: 0.16, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.2141, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.27, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-a4500:
  - {provider: RunPod, tier: community, usd_per_hour: 0.19, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.25, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-a4000:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.0881, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.17, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.25, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

t4:
  - {provider: AWS, tier: on-demand, usd_per_hour: 0.526, date: 2026-07-20, source: aws/karpenter-provider-aws (g4dn.xlarge)}

v100-sxm2-32gb:
  - {provider: AWS, tier: on-demand, usd_per_hour: 3.9015, date: 2026-07-20, source: aws/karpenter-provider-aws (p3dn.24xlarge)}

v100-sxm2-16gb:
  - {provider: RunPod, tier: community, usd_per_hour: 0.23, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: AWS, tier: on-demand, usd_per_hour: 3.06, date: 2026-07-20, source: aws/karpenter-provider-aws (p3.2xlarge)}

v100-pcie-16gb:
  - {provider: RunPod, tier: community, usd_per_hour: 0.19, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-5090:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.463, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.69, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 1.39, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-5080:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.2489, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.39, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-5070-ti:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1622, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-5070:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1556, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-5060-ti:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.0944, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-5060:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.0909, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-4090:
  - {provider: RunPod, tier: community, usd_per_hour: 0.34, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.343, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.89, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-4080-super:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.2459, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.28, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-4080:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.2356, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.27, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-4070-ti-super:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1711, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-4070-ti:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1414, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.19, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-4070-super:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.0896, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-4070:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1163, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-4060-ti:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.0763, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-4060:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.0778, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-3090-ti:
  - {provider: RunPod, tier: community, usd_per_hour: 0.27, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-3090:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1222, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.22, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}
  - {provider: RunPod, tier: on-demand, usd_per_hour: 0.5, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-3080-ti:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.121, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.18, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-3080:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1077, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.17, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-3070-ti:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.1637, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}

rtx-3070:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.0689, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
  - {provider: RunPod, tier: community, usd_per_hour: 0.13, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed}

rtx-3060-ti:
  - {provider: Vast.ai, tier: community, usd_per_hour: 0.0622, date: 2026-11-14, source: toolshedlabs-hash/gpu-price-feed (lowest offer)}
