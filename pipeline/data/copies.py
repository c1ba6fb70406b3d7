"""Finds copies among images, from their identities alone and in near-linear time.

Two images are copies only if they are much closer to each other than to their other neighbours.
Among many similar images, such as the frames of a fixed camera, a small distance proves nothing.
"""

import math

import numpy as np

from pipeline.data.identity import (
    DETAIL_NORM,
    ORIENTATION_COUNT,
    ORIENTATION_PERMUTATIONS,
    SKETCH_INPUTS,
    SKETCH_LENGTH,
    SKETCH_STEP,
)

NEIGHBOR_COUNT = 8
SEARCH_DIMENSIONS = 10  # a k-d tree is slow in more
MAX_SKETCH_DISTANCE = 4.5  # grey levels, as the RMS over the thumbnail
MIN_SKETCH_RATIO = 2  # of the neighbours' distance to the copy's
MAX_DETAIL_DISTANCE = 0.4  # between unit vectors; unrelated images have about 1.4
MIN_DETAIL_RATIO = 2.5
CANDIDATE_EPS = 3  # of the approximate search; a copy is so close that it is rarely missed
QUERY_BATCH_SIZE = 1024


def find_copies(identities: np.ndarray) -> np.ndarray:
    """Return an id for each image, which it shares only with its copies.

    `identities` is [N] of IDENTITY_DTYPE.
    """
    _, first_rows, ids = np.unique(identities["digest"], return_index=True, return_inverse=True)
    forms = np.full(len(first_rows), 255)
    np.minimum.at(forms, ids, identities["form"])
    pairs = [np.empty((2, 0), int)]
    is_lossless_and_equal_size = forms.min() == forms.max() != 0
    if not is_lossless_and_equal_size:
        candidates = _find_resampled_pairs(identities["sketch"][first_rows])
        first, second = forms[candidates]
        # Neither compression nor resizing explains a difference between lossless equal-size files.
        pairs.append(candidates[:, (first == 0) | (first != second)])
    details = identities["detail"][first_rows]
    rows = np.flatnonzero(details.any(1))
    if len(rows) > 1:
        pairs.append(rows[_find_transformed_pairs(details[rows])])
    return find_components(len(first_rows), *np.concatenate(pairs, 1))[ids]


def _find_resampled_pairs(sketches: np.ndarray) -> np.ndarray:
    """Return [2, pairs] of rows that differ only as much as compression or resizing explains."""
    from scipy.spatial import KDTree

    points = sketches * np.float32(SKETCH_STEP / (SKETCH_LENGTH * SKETCH_INPUTS) ** 0.5)
    points -= points.mean(0)
    projected = points @ _compute_principal_axes(points)
    _, neighbors = KDTree(projected).query(
        projected,
        NEIGHBOR_COUNT + 1,
        eps=1,
        distance_upper_bound=MAX_SKETCH_DISTANCE * MIN_SKETCH_RATIO,
        workers=-1,
    )
    padded = np.vstack([points, np.full_like(points[:1], np.inf)])  # for a missing neighbour
    distances = np.stack([np.linalg.norm(padded[n] - points, axis=1) for n in neighbors.T], 1)
    background = np.sort(distances, axis=1)[:, -2:-1]
    limits = np.minimum(MAX_SKETCH_DISTANCE, background / MIN_SKETCH_RATIO)
    rows, columns = np.nonzero(distances <= limits)
    return np.stack([rows, neighbors[rows, columns]])


def _find_transformed_pairs(details: np.ndarray) -> np.ndarray:
    """Return [2, pairs] of rows whose local contrast matches in some orientation."""
    from scipy.spatial import KDTree

    points = details / np.float32(DETAIL_NORM)
    axes = _compute_principal_axes(points - points.mean(0))
    # Row `image * ORIENTATION_COUNT + orientation` of both arrays is one oriented image.
    oriented = details[:, ORIENTATION_PERMUTATIONS].reshape(-1, details.shape[1])
    projected = np.stack([points[:, order] @ axes for order in ORIENTATION_PERMUTATIONS], 1)
    tree = KDTree(projected.reshape(len(oriented), -1), balanced_tree=False, compact_nodes=False)

    def query_neighbors(
        rows: np.ndarray, count: int, eps: float, radius: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return other images near `rows` and their distances, which are inf for padding."""
        _, oriented_rows = tree.query(
            projected[rows, 0], count, eps, distance_upper_bound=radius, workers=-1
        )
        images = oriented_rows // ORIENTATION_COUNT
        neighbor_points = oriented[oriented_rows % len(oriented)] / np.float32(DETAIL_NORM)
        differences = neighbor_points - points[rows, None]
        distances = np.sqrt(np.einsum("nkd,nkd->nk", differences, differences))
        distances[(images == len(points)) | (images == rows[:, None])] = np.inf
        return images, distances

    # An isotropic difference shrinks to about 0.4 of its length in the projection.
    radius = 0.6 * MAX_DETAIL_DISTANCE
    background = np.zeros(len(points))
    pairs, pair_distances = [], []
    for rows in np.array_split(np.arange(len(points)), math.ceil(len(points) / QUERY_BATCH_SIZE)):
        images, distances = query_neighbors(rows, 2 * ORIENTATION_COUNT, CANDIDATE_EPS, radius)
        indices, columns = np.nonzero(distances <= MAX_DETAIL_DISTANCE)
        pairs.append(np.stack([rows[indices], images[indices, columns]]))
        pair_distances.append(distances[indices, columns])
    candidates = np.concatenate(pairs, 1)
    matched_rows = np.unique(candidates)
    for rows in np.array_split(matched_rows, len(matched_rows) // QUERY_BATCH_SIZE + 1):
        neighbors = query_neighbors(rows, 2 * ORIENTATION_COUNT * NEIGHBOR_COUNT, 1, np.inf)
        for row, images, distances in zip(rows, *neighbors, strict=True):
            order = np.argsort(distances)[: np.isfinite(distances).sum()]
            nearest = np.sort(np.unique(images[order], return_index=True)[1])[:NEIGHBOR_COUNT]
            background[row] = distances[order[nearest]].max(initial=0)
    limits = background[candidates].min(0) / MIN_DETAIL_RATIO
    return candidates[:, np.concatenate(pair_distances) <= limits]


def _compute_principal_axes(centered_points: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(centered_points.T @ centered_points)[1][:, -SEARCH_DIMENSIONS:]


def find_components(node_count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the connected component of each node, given edges from `sources` to `targets`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = coo_array((np.ones(len(sources), bool), (sources, targets)), (node_count, node_count))
    return np.asarray(connected_components(edges, directed=False)[1])
