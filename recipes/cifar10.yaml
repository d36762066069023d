# Class-conditional CIFAR-10 in pixels, with the amount of training of Karras et al. 2022: 200 million images.
# Not yet run at full size. The batch is for each of 8 GPUs.
dataset_name: cifar10
preset: base
patch_size: 2
train_batch_size: 64
num_train_epochs: 4000
allow_copies: true  # the default limit is 1,000 passes
random_flip: true
augment: 0.12
output_dir: runs/cifar10
