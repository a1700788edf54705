defmodule Bench.Programs.Scholar do
  @moduledoc """
  Scholar's algorithms, called as its users call them.

  Each gives the results that are unique, so a singular vector loses its sign. A fit that
  amplifies rounding has few iterations, or a tolerance of its own.
  """

  import Bench.Input
  import Bench.Programs.Libraries, only: [scaled: 1]

  alias Bench.Programs.Libraries
  alias Scholar.{Cluster, Covariance, Decomposition, DiscriminantAnalysis, Impute, Interpolation}
  alias Scholar.CrossDecomposition.PLSSVD
  alias Scholar.FeatureExtraction.CountVectorizer
  alias Scholar.{Linear, Manifold, Metrics, NaiveBayes, Neighbors, Optimize, Preprocessing}

  @classes [num_classes: 5]

  @spec programs() :: [Bench.Program.t()]
  def programs do
    Libraries.programs(
      :scholar,
      Enum.concat([
        clustering(),
        decompositions(),
        linear_models(),
        classifiers(),
        neighbours(),
        manifolds(),
        curves(),
        preprocessing(),
        metrics()
      ])
    )
  end

  defp clustering do
    [
      {:k_means, [blobs(5000, 16), key()],
       &Cluster.KMeans.fit(&1, num_clusters: 5, key: &2).inertia},
      # Scholar 0.4.2 can fit only as many Gaussians as there are features.
      {:gaussian_mixture, [blobs(2000, 5), key()],
       &Cluster.GaussianMixture.fit(&1, num_gaussians: 5, key: &2).means},
      {:affinity_propagation, [blobs(200, 8), key()],
       &Cluster.AffinityPropagation.fit(&1, key: &2, damping_factor: 0.9).labels},
      {:dbscan, [blobs(500, 4)], &Cluster.DBSCAN.fit(&1, eps: 1.0).labels},
      {:hdbscan, [blobs(200, 4)], &Cluster.HDBSCAN.fit(&1).labels},
      {:optics, [blobs(200, 4)], &Cluster.OPTICS.fit(&1, eps: 2.0).labels},
      {:hierarchical, [blobs(200, 8)], &Cluster.Hierarchical.fit(&1).dissimilarities},
      {:spectral_clustering, [blobs(200, 4), key()],
       &together(Cluster.SpectralClustering.fit(&1, num_clusters: 5, gamma: 0.1, key: &2).labels)}
    ]
  end

  defp decompositions do
    [
      {:pca, [blobs(3000, 60)], &Decomposition.PCA.fit(&1, num_components: 4).components, 1.0e-3},
      {:kernel_pca, [blobs(300, 8)],
       &Decomposition.KernelPCA.fit(&1, num_components: 4, kernel: :rbf).eigenvalues},
      {:truncated_svd, [blobs(3000, 60), key()],
       &Decomposition.TruncatedSVD.fit(&1, num_components: 4, key: &2).singular_values},
      {:pls_svd, [blobs(3000, 60), blobs(3000, 8)], &Nx.abs(PLSSVD.fit(&1, &2).x_weights),
       1.0e-3},
      {:ledoit_wolf, [blobs(3000, 60)], &Covariance.LedoitWolf.fit(&1).covariance},
      {:shrunk_covariance, [blobs(3000, 60)], &Covariance.ShrunkCovariance.fit(&1).covariance}
    ]
  end

  defp linear_models do
    regression = [samples(3000, 60), series(3000)]
    labelled = [samples(3000, 20), labels(3000)]

    [
      {:linear_regression, regression, &Linear.LinearRegression.fit/2},
      {:ridge_regression, regression, &Linear.RidgeRegression.fit/2},
      {:ridge_cholesky, regression, &Linear.RidgeRegression.fit(&1, &2, solver: :cholesky)},
      {:bayesian_ridge, [samples(1000, 20), series(1000)],
       &Linear.BayesianRidgeRegression.fit(&1, &2, iterations: 10).coefficients, 1.0e-3},
      {:polynomial_regression, [samples(3000, 6), series(3000)],
       &Linear.PolynomialRegression.fit/2},
      {:isotonic_regression, [series(2000), series(2000)],
       &Linear.IsotonicRegression.fit(&1, Nx.add(&1, &2), increasing: true).y_thresholds},
      {:logistic_regression, labelled,
       &Linear.LogisticRegression.fit(&1, &2, [max_iterations: 5] ++ @classes), 1.0e-2},
      {:svm, labelled, &Linear.SVM.fit(&1, &2, [iterations: 50] ++ @classes), 1.0e-2}
    ]
  end

  defp classifiers do
    measured = [samples(5000, 30), labels(5000)]
    counted = [integers({scaled(5000), 100}, 0..4), labels(5000)]

    [
      {:linear_discriminant, measured, classifier(DiscriminantAnalysis.Linear)},
      {:quadratic_discriminant, measured, classifier(DiscriminantAnalysis.Quadratic)},
      {:gaussian_bayes, measured, classifier(NaiveBayes.Gaussian)},
      {:multinomial_bayes, counted, classifier(NaiveBayes.Multinomial), 1.0e-3},
      {:complement_bayes, counted, classifier(NaiveBayes.Complement), 1.0e-3},
      {:bernoulli_bayes, counted, classifier(NaiveBayes.Bernoulli), 1.0e-3}
    ]
  end

  defp neighbours do
    {data, queries} = {samples(2000, 8), normal({200, 8})}
    five = [num_neighbors: 5]

    [
      {:brute_knn, [data, queries], search(Neighbors.BruteKNN, five)},
      {:kd_tree, [samples(1000, 3), normal({100, 3})], search(Neighbors.KDTree, five)},
      {:projection_forest, [data, queries, key()],
       &search(Neighbors.RandomProjectionForest, [num_trees: 4, key: &3] ++ five).(&1, &2)},
      {:nn_descent, [samples(200, 8), key()],
       &Neighbors.NNDescent.fit(&1, [key: &2] ++ five).distances},
      {:large_vis, [samples(500, 8), key()],
       &elem(Neighbors.LargeVis.fit(&1, [key: &2] ++ five), 1)},
      {:knn_classifier, [data, labels(2000), queries],
       predictor(Neighbors.KNNClassifier, five ++ @classes)},
      {:knn_regressor, [data, samples(2000, 1), queries],
       predictor(Neighbors.KNNRegressor, five)},
      {:radius_classifier, [data, labels(2000), queries],
       predictor(Neighbors.RadiusNNClassifier, [radius: 2.5] ++ @classes)},
      {:radius_regressor, [data, series(2000), queries],
       predictor(Neighbors.RadiusNNRegressor, [radius: 4.0] ++ @classes)}
    ]
  end

  defp manifolds do
    [
      {:mds, [blobs(100, 8), key()], &Manifold.MDS.fit(&1, key: &2, max_iter: 30).stress, 1.0e-3},
      {:tsne, [blobs(300, 8), key()],
       &Manifold.TSNE.fit(&1, key: &2, init: :random, num_iters: 10, learning_rate: 10), 1.0e-2},
      {:trimap, [blobs(200, 8), key()],
       &Manifold.Trimap.transform(&1, key: &2, num_iters: 10, knn_algorithm: :brute), 1.0e-2}
    ]
  end

  defp curves do
    knots = [normal({300}), uniform({scaled(3000)}, 0, 1)]

    [
      {:linear_interpolation, knots, interpolator(Interpolation.Linear)},
      {:cubic_spline, knots, interpolator(Interpolation.CubicSpline), 1.0e-3},
      {:bezier_spline, knots, interpolator(Interpolation.BezierSpline), 1.0e-3},
      {:monotonic_spline, knots, interpolator(Interpolation.MonotonicCubicSpline), 1.0e-3},
      {:simpson, [uniform({scaled(100), 1001}, 0, 1)], &Scholar.Integrate.simpson_uniform/1},
      {:bfgs, [normal({20})], &Optimize.BFGS.minimize(&1, fn x -> bowl(x) end).fun},
      {:nelder_mead, [normal({4})], &Optimize.NelderMead.minimize(&1, fn x -> bowl(x) end).fun},
      {:brent, [uniform({}, 3, 5)], &Optimize.Brent.minimize(-2.0, &1, fn x -> bowl(x) end).fun}
    ]
  end

  defp preprocessing do
    table = [samples(10_000, 30)]

    [
      {:standard_scaler, table, &Preprocessing.StandardScaler.fit_transform(&1, axes: [0])},
      {:min_max_scaler, table, &Preprocessing.MinMaxScaler.fit_transform(&1, axes: [0])},
      {:robust_scaler, table, &Preprocessing.RobustScaler.fit_transform/1},
      {:normalizer, table, &Preprocessing.Normalizer.fit_transform(&1, axes: [1])},
      {:one_hot_encoder, [labels(10_000)],
       &Preprocessing.OneHotEncoder.fit_transform(&1, num_categories: 5)},
      {:simple_imputer, table, &Impute.SimpleImputer.fit(with_gaps(&1), strategy: :median)},
      {:knn_imputer, [samples(100, 8)], &Impute.KNNImputter.fit(with_gaps(&1)).statistics},
      {:count_vectorizer, [integers({scaled(200), 50}, 0..999)],
       &CountVectorizer.fit_transform(&1, max_token_id: 999)}
    ]
  end

  defp metrics do
    [
      {:f1_score, [labels(100_000), labels(100_000)],
       &Metrics.Classification.f1_score(&1, &2, @classes)},
      {:log_loss, [labels(20_000), uniform({scaled(20_000), 5}, 0.01, 0.4)],
       &Metrics.Classification.log_loss(&1, &2, @classes)},
      {:r2_score, [series(100_000), series(100_000)], &Metrics.Regression.r2_score/2},
      {:silhouette, [blobs(1000, 8), labels(1000)],
       &Metrics.Clustering.silhouette_samples(&1, &2, num_clusters: 5), 1.0e-3},
      {:ndcg, [uniform({scaled(1000)}, 0, 3), series(1000)], &Metrics.Ranking.ndcg_n/2},
      {:pairwise_cosine, [samples(1000, 60)], &Metrics.Distance.pairwise_cosine/1},
      {:correlation_matrix, [samples(3000, 60)], &Scholar.Stats.correlation_matrix/1},
      {:kurtosis, [samples(10_000, 30)], &Scholar.Stats.kurtosis/1, 1.0e-3}
    ]
  end

  defp samples(rows, columns), do: normal({scaled(rows), columns})
  defp series(length), do: normal({scaled(length)})
  defp labels(length), do: integers({scaled(length)}, 0..4)

  # Five clusters, well apart.
  defp blobs(rows, columns) do
    given({scaled(rows), columns}, :f32, fn ->
      :rand.seed(:exsss, columns)

      for row <- 1..scaled(rows), column <- 1..columns do
        5 * :math.sin((rem(row, 5) + 1) ** 2 * column) + :rand.normal() / 2
      end
    end)
  end

  defp classifier(module), do: &module.predict_probability(module.fit(&1, &2, @classes), &1)
  defp predictor(module, opts), do: &module.predict(module.fit(&1, &2, opts), &3)
  defp search(module, opts), do: &elem(module.predict(module.fit(&1, opts), &2), 1)

  defp interpolator(module) do
    fn y, targets ->
      knots = Nx.iota(Nx.shape(y), type: :f32)
      module.predict(module.fit(knots, y), Nx.multiply(targets, Nx.size(y) - 1))
    end
  end

  # Which samples share the first one's cluster, whatever its number.
  defp together(labels), do: Nx.equal(labels, labels[0])

  defp with_gaps(x), do: Nx.select(Nx.greater(x, 1.5), Nx.Constants.nan(), x)

  defp bowl(x), do: x |> Nx.subtract(Nx.cos(x)) |> Nx.pow(2) |> Nx.sum() |> Nx.add(1)
end
