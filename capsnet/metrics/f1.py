"""The F1 score, averaged over the classes."""

from ..labels import Predictions


def compute_f1(predictions: Predictions) -> float:
    """Return the F1 score of `predictions`, as scikit-learn's `average="macro"` does."""
    guess, truth = predictions.guess, predictions.truth
    class_f1 = 2 * (guess & truth).sum(0).double() / (guess.sum(0) + truth.sum(0))
    if predictions.several_labels:
        return class_f1.nan_to_num().mean().item()
    return class_f1.nanmean().item()
