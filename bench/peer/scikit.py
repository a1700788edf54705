"""scikit-learn's answers to the problems that the Scholar checks solve."""

import numpy as np
from sklearn import cluster, datasets, decomposition, linear_model


def iris():
    x, labels = datasets.load_iris(return_X_y=True)
    return ((x - x.mean(0)) / x.std(0)).astype(np.float32), labels.astype(np.int32)


def blobs():
    return datasets.make_blobs(2000, 16, centers=5, random_state=0)[0].astype(np.float32)


def k_means(x, clusters):
    model = cluster.KMeans(int(clusters), n_init=10, random_state=0).fit(x)
    return model.cluster_centers_, model.inertia_


k_means.canonical = lambda centres, inertia: (centres[centres[:, 0].argsort()], inertia)


def pca(x, components):
    model = decomposition.PCA(int(components), svd_solver="full").fit(x)
    return model.components_, model.explained_variance_


pca.canonical = lambda components, variance: (components * np.sign(components[:, :1]), variance)


def logistic_regression(x, labels, alpha):
    # Scholar adds alpha * |w|^2 to the mean loss; scikit-learn adds half of it to the summed loss.
    model = linear_model.LogisticRegression(
        alpha=2 * float(alpha) * len(x), tol=1e-10, max_iter=10_000
    )
    return model.fit(x.astype(np.float64), labels).predict_proba(x)
