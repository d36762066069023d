# Text to image at 256 pixels, in latents, with the settings of Esser et al. 2024's scaling study.
# Not yet run at full size. The batch is for each of 64 GPUs. Give --train_data_dir, with captions.
preset: xxl
patch_size: 2
vae: stabilityai/sd-vae-ft-mse
text_encoder: google/flan-t5-base
resolution: 256
train_batch_size: 64
max_train_steps: 500000
optimizer: adamw
learning_rate: 1e-4
lr_scheduler: constant_with_warmup
lr_warmup_steps: 1000
weighting_scheme: logit_normal
logit_mean: 0
logit_std: 1
output_dir: runs/text-to-image
