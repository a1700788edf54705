defmodule Bench.ScholarTest do
  use ExUnit.Case

  alias Bench.{Agreement, Peer}
  alias Scholar.Cluster.KMeans
  alias Scholar.Decomposition.PCA
  alias Scholar.Linear.{LinearRegression, LogisticRegression}

  test "KMeans finds scikit-learn's centres" do
    [x] = data("blobs")
    model = KMeans.fit(x, num_clusters: 5, key: Nx.Random.key(1))
    reference = Peer.bind("scikit.k_means", [x, Nx.s32(5)])
    assert Agreement.check!(reference, {model.clusters, model.inertia}) == :ok
  end

  test "PCA finds scikit-learn's components" do
    [x] = data("blobs")
    model = PCA.fit(x, num_components: 4)
    reference = Peer.bind("scikit.pca", [x, Nx.s32(4)])
    assert Agreement.check!(reference, {model.components, model.explained_variance}) == :ok
  end

  test "logistic regression reaches scikit-learn's optimum" do
    [x, labels] = data("iris")
    # In f32 the line search stops seeing the loss fall before the optimum is this near.
    x = Nx.as_type(x, :f64)
    model = LogisticRegression.fit(x, labels, num_classes: 3, alpha: 0.125, tol: 1.0e-7)
    probabilities = LogisticRegression.predict_probability(model, x)
    reference = Peer.bind("scikit.logistic_regression", [x, labels, Nx.f32(0.125)])
    assert Agreement.check!(reference, probabilities, 1.0e-5) == :ok
  end

  test "linear regression fits a one-hot feature, whose columns are dependent" do
    categories = Nx.tensor([0, 1, 2, 0, 1, 2, 0])
    x = Nx.equal(Nx.new_axis(categories, 1), Nx.iota({3}))
    model = LinearRegression.fit(x, Nx.add(Nx.multiply(categories, 4), 1))
    predictions = Nx.to_flat_list(LinearRegression.predict(model, Nx.eye(3)))
    assert Enum.map(predictions, &Float.round(&1, 4)) == [1.0, 5.0, 9.0]
  end

  defp data(name), do: "scikit.#{name}" |> Peer.bind([]) |> Peer.outputs()
end
