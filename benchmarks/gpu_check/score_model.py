"""Load a registered model through MLflow alone, and print its accuracy on scikit-learn's digits."""

import argparse
import base64
import io

import mlflow
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

IMAGE_COUNT = 200
MAX_PIXEL_VALUE = 16


def encode_png(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray((pixels * 255 / MAX_PIXEL_VALUE).astype(np.uint8)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_uri")
    model = mlflow.pyfunc.load_model(parser.parse_args().model_uri, suppress_warnings=True)
    digits = load_digits()
    files = np.array([encode_png(image) for image in digits.images[:IMAGE_COUNT]], object)
    labels = model.predict(files)["label"].astype(int)
    print(np.mean(labels == digits.target[:IMAGE_COUNT]))


if __name__ == "__main__":
    main()
