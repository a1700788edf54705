defmodule Bench.Programs.Media do
  @moduledoc "NxImage on photographs and NxSignal on sound, called as their users call them."

  import Bench.Input
  import Bench.Programs.Libraries, only: [scaled: 1]

  alias Bench.Programs.Libraries
  alias NxSignal.{PeakFinding, Waveforms, Windows}

  @rate 16_000
  @frames [overlap_length: 240, fft_length: 400, sampling_rate: @rate]

  @spec programs() :: [Bench.Program.t()]
  def programs, do: Libraries.programs(:media, images() ++ spectra() ++ signals())

  defp images do
    photo = [integers({scaled(1), 480, 640, 3}, 0..255, :u8)]
    floats = [uniform({scaled(1), 480, 640, 3}, 0, 1)]
    channels = [uniform({3}, 0.4, 0.5), uniform({3}, 0.2, 0.3)]

    [
      {:resize_nearest, photo, &NxImage.resize(&1, {224, 224}, method: :nearest)},
      {:resize_bilinear, floats, &NxImage.resize(&1, {224, 224}, method: :bilinear)},
      {:resize_bicubic, floats, &NxImage.resize_short(&1, 256, method: :bicubic)},
      {:enlarge_lanczos, floats, &NxImage.resize(&1, {720, 960}, method: :lanczos3), 1.0e-3},
      {:center_crop, photo, &NxImage.center_crop(&1, {224, 224})},
      {:normalize_image, floats ++ channels, &NxImage.normalize/3},
      {:to_continuous, photo, &NxImage.to_continuous(&1, 0, 1)},
      {:from_continuous, floats, &NxImage.from_continuous(&1, 0, 1), 1 / 255},
      {:featurize, photo ++ channels, &featurize/3}
    ]
  end

  defp spectra do
    sound = [normal({scaled(10 * @rate)})]

    [
      {:stft, sound, &stft/1},
      {:stft_to_mel, sound, &NxSignal.stft_to_mel(stft(&1), @rate, fft_length: 400, mel_bins: 80),
       1.0e-3},
      {:istft, [normal({scaled(1000), 400}), normal({scaled(1000), 400})],
       &NxSignal.istft(Nx.complex(&1, &2), Windows.hamming(n: 400), @frames)},
      {:as_windowed, sound,
       &NxSignal.as_windowed(&1, window_length: 400, stride: 160, padding: :reflect)},
      {:overlap_and_add, [normal({scaled(1000), 400})],
       &NxSignal.overlap_and_add(&1, overlap_length: 240)}
    ]
  end

  defp signals do
    length = scaled(10 * @rate)
    times = [uniform({length}, 0, 1)]

    [
      {:argrelmax, [normal({scaled(20_000)})], &PeakFinding.argrelmax(&1, order: 3)},
      {:chirp, times, &Waveforms.chirp(&1, 1, 1, 10, method: :quadratic)},
      {:sawtooth, times, &Waveforms.sawtooth(Nx.multiply(&1, 6), width: 0.5)},
      {:gaussian_pulse, times, &Waveforms.gaussian_pulse(&1, center_frequency: 4)},
      {:polynomial_sweep, times ++ [uniform({4}, 0, 2)], &Waveforms.polynomial_sweep/2},
      {:windowed_sinc, times,
       &Nx.multiply(NxSignal.Filters.sinc(&1), Windows.blackman(n: length))}
    ]
  end

  defp featurize(photo, mean, deviation) do
    photo
    |> NxImage.to_continuous(0, 1)
    |> NxImage.resize_short(256)
    |> NxImage.center_crop({224, 224})
    |> NxImage.normalize(mean, deviation)
  end

  defp stft(sound), do: sound |> NxSignal.stft(Windows.hann(n: 400), @frames) |> elem(0)
end
