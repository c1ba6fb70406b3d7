"""Accuracy under attack, beside that under the Adversarial Robustness Toolbox (ART).

pip install adversarial-robustness-toolbox
python -m benchmarks.attacks EPSILON IMAGE_COUNT MODEL...

The models are single-label ones, and are scored on the first IMAGE_COUNT of their test images. ART
attacks with our loss and gradient, and also as it would by default: with the cross-entropy, and
with the gradient that training uses.
"""

import sys
from contextlib import nullcontext

import torch
from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

import pipeline
from capsnet.capsules import to_multi_hot
from capsnet.network import CapsNet
from pipeline.data.batches import get_first_batch
from pipeline.evaluation.attacks import PGD_PATH_LENGTH, FullGradientMode, attack_images
from pipeline.evaluation.model_data import load_own_dataset
from pipeline.evaluation.perturbations import Attack, parse_perturbations


class LogitNetwork(nn.Module):
    """Maps images to the class logits of `net`."""

    def __init__(self, net: CapsNet, has_full_gradient: bool) -> None:
        super().__init__()
        self.net = net
        self.gradient_mode = FullGradientMode if has_full_gradient else nullcontext

    def forward(self, images: Tensor) -> Tensor:
        with self.gradient_mode():
            return self.net.compute_class_capsules(images).log_odds


class MarginLoss(nn.Module):
    """The highest wrong logit minus the true one, for one-hot `labels`."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return ((logits - 1e9 * labels).amax(1) - (logits * labels).sum(1)).sum()


def attack_with_art(
    network: LogitNetwork, loss: nn.Module, images: Tensor, truth: Tensor, attack: Attack
) -> Tensor:
    """Return ART's adversarial examples for `images`, whose one-hot labels are `truth`."""
    classifier = PyTorchClassifier(
        network, loss, images.shape[1:], truth.shape[1], clip_values=(0, 1), device_type="cpu"
    )
    options = {"eps": attack.epsilon, "batch_size": 100}
    if attack.name == "fgsm":
        method = FastGradientMethod(classifier, eps_step=attack.epsilon, **options)
    else:
        step_size = PGD_PATH_LENGTH * attack.epsilon / attack.step_count
        options |= {"eps_step": step_size, "max_iter": attack.step_count, "num_random_init": 1}
        method = ProjectedGradientDescentPyTorch(classifier, verbose=False, **options)
    return torch.from_numpy(method.generate(images.numpy(), truth.float().numpy()))


def compare_attacks(model_name: str, epsilon: str, image_count: int) -> None:
    """Print a row of accuracies in percent for each attack on the model `model_name`."""
    model = pipeline.load(model_name, device="cpu")
    dataset = load_own_dataset(model)
    images, labels, *_ = get_first_batch(dataset, dataset.test, image_count)
    truth = to_multi_hot(labels, len(model.classes))

    @torch.no_grad()
    def format_accuracy(inputs: Tensor) -> str:
        is_correct = (model.decide_labels(model.net(inputs).lengths) == truth).all(1)
        return f"{100 * is_correct.float().mean():.1f}"

    for attack in parse_perturbations("fgsm,pgd", epsilon):
        assert isinstance(attack, Attack)
        examples = [images, attack_images(model, images, truth, attack)]
        for has_full_gradient, loss in (True, MarginLoss()), (False, nn.CrossEntropyLoss()):
            network = LogitNetwork(model.net, has_full_gradient)
            examples.append(attack_with_art(network, loss, images, truth, attack))
        print(" | ".join([model_name, attack.name, *map(format_accuracy, examples)]), flush=True)


def main() -> None:
    """Run the comparison for the command line's arguments."""
    epsilon, image_count, *model_names = sys.argv[1:]
    print("model | attack | clean | ours | ART, our loss and gradient | ART's default")
    for model_name in model_names:
        compare_attacks(model_name, epsilon, int(image_count))


if __name__ == "__main__":
    main()
