# DiT-XL/2 on ImageNet at 256 pixels, in latents, as Peebles and Xie 2023 train it for 400,000 steps.
# It is trained as a flow, like SiT (Ma et al. 2024); the paper's DDPM also learns its variance, which ours does not.
# Not yet run at full size. The batch is for each of 8 GPUs. Give --train_data_dir.
model_config: recipes/dit-xl-2.json
vae: stabilityai/sd-vae-ft-mse
resolution: 256
random_flip: true
augment: 0
train_batch_size: 32
max_train_steps: 400000
optimizer: adamw
learning_rate: 1e-4
adam_beta2: 0.999
weight_decay: 0
lr_scheduler: constant
ema_decay: 0.9999
weighting_scheme: uniform
output_dir: runs/imagenet-256
