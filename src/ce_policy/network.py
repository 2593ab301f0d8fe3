"""The DQN's multilayer perceptron and its Adam optimizer, in float32 NumPy.

Importing torch would take several hundred megabytes for a network of a few thousand parameters.
Parameter names, initialization and arithmetic follow torch's `nn.Sequential` of `Linear` and `ReLU`
layers, so stored policies and seeds are interchangeable with that implementation.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

Parameters = dict[str, np.ndarray]
"""By tensor name: "0.weight" with shape (outputs, inputs), "0.bias", "2.weight", and so on."""

_MANTISSA_RANGE = 2**24  # The number of distinct float32 samples in [0, 1).
_ADAM_BETA1, _ADAM_BETA2, _ADAM_EPSILON = 0.9, 0.999, 1e-8


def initialize_parameters(layer_sizes: Sequence[int], seed: int) -> Parameters:
    """Sample each layer uniformly within ±1/sqrt(inputs), as after `torch.manual_seed(seed)`."""
    # RandomState is the same Mersenne Twister as torch's CPU generator, with the same seeding.
    rng = np.random.RandomState(seed % 2**32)
    parameters = {}
    for index, (input_size, output_size) in enumerate(itertools.pairwise(layer_sizes)):
        bound = float(np.float32(1 / math.sqrt(input_size)))
        shapes = (output_size, input_size), (output_size,)
        for name, shape in zip(_get_tensor_names(index), shapes, strict=True):
            samples = rng.randint(2**32, size=shape, dtype=np.uint32) % _MANTISSA_RANGE
            parameters[name] = (bound * (2 * samples / _MANTISSA_RANGE - 1)).astype(np.float32)
    return parameters


def compute_activations(parameters: Parameters, inputs: np.ndarray) -> list[np.ndarray]:
    """The forward pass: `inputs` with shape (batch, features), then the output of each layer."""
    activations, layer_count = [inputs], len(parameters) // 2
    for index in range(layer_count):
        weight_name, bias_name = _get_tensor_names(index)
        outputs = activations[-1] @ parameters[weight_name].T + parameters[bias_name]
        activations.append(np.maximum(outputs, 0) if index < layer_count - 1 else outputs)
    return activations


def compute_gradients(
    parameters: Parameters, states: np.ndarray, actions: np.ndarray, targets: np.ndarray
) -> Parameters:
    """Gradients of the mean squared error between Q(states, actions) and `targets`.

    `states` has shape (batch, features). `actions` and `targets` have shape (batch,).
    """
    *layer_inputs, q_values = compute_activations(parameters, states)
    rows = np.arange(len(states))
    output_gradient = np.zeros_like(q_values)
    output_gradient[rows, actions] = 2 * (q_values[rows, actions] - targets) / len(states)
    gradients = {}
    for index, inputs in reversed(list(enumerate(layer_inputs))):
        weight_name, bias_name = _get_tensor_names(index)
        gradients[weight_name] = output_gradient.T @ inputs
        gradients[bias_name] = output_gradient.sum(0)
        output_gradient = (output_gradient @ parameters[weight_name]) * (inputs > 0)
    return gradients


class AdamOptimizer:
    """Adam, with `weight_decay` as an L2 penalty on the gradient (not decoupled as in AdamW)."""

    def __init__(self, parameters: Parameters, learning_rate: float, weight_decay: float) -> None:
        self._learning_rate, self._weight_decay = learning_rate, weight_decay
        self._first_moments = {name: np.zeros_like(value) for name, value in parameters.items()}
        self._second_moments = {name: np.zeros_like(value) for name, value in parameters.items()}
        self._step_count = 0

    def apply_gradients(self, parameters: Parameters, gradients: Parameters) -> None:
        """Update the arrays of `parameters` in place."""
        self._step_count += 1
        step_size = self._learning_rate / (1 - _ADAM_BETA1**self._step_count)
        bias_correction = math.sqrt(1 - _ADAM_BETA2**self._step_count)
        for name, value in parameters.items():
            gradient = gradients[name] + self._weight_decay * value
            first_moment, second_moment = self._first_moments[name], self._second_moments[name]
            first_moment += (1 - _ADAM_BETA1) * (gradient - first_moment)
            second_moment += (1 - _ADAM_BETA2) * (gradient**2 - second_moment)
            denominator = np.sqrt(second_moment) / bias_correction + _ADAM_EPSILON
            value -= step_size * first_moment / denominator


def _get_tensor_names(layer_index: int) -> tuple[str, str]:
    # The odd indices of the stored names belong to the ReLU layers, which have no parameters.
    return f"{2 * layer_index}.weight", f"{2 * layer_index}.bias"
