format: 1
command: evaluate
net: LeNet5
weights: train/original.safetensors
data: small.npz
data_dir: null
mean: null
std: null
image_size: 16
classes: []
split_seed: 0
seed: 0
device: cpu
calibration: 64
keep: []
allow_pickle: false
precisions: [8, 4]
compression: null
ip_method: loss
ip_budget: weights
layer_activations: false
overrides: null
no_reconstruction: false
qat_epochs: null
bit_sparsity: 0.0
batch_size: 64
prune: [0.7]
max_macs: []
max_params: []
max_layer_ratio: null
scorer: gnn
run: train
retrain_epochs: 1
retrain_lr: 0.003
retrain_decay: one-cycle
versions: {python: 3.11.7, gnnprune: 0.1.0, torch: 2.14.1, torchvision: 0.29.1, torch_geometric: 2.8.1,
  numpy: 2.4.6, onnxruntime: 1.32.0, pulp: 3.3.2}
