//! Parts the two to eight channels of pixels, or puts them together, a whole vector of each at a time with AVX-512.

use std::arch::x86_64::*;
use std::sync::OnceLock;

use fearless_simd::Level;

use super::plane::Axis;

const VECTOR: usize = 64;
const MAX_COUNT: usize = 8;

/// How each vector of the target comes from those of the source, which are taken in pairs.
struct Pattern {
    /// For each byte, its index in its pair.
    indices: [[u8; VECTOR]; MAX_COUNT],
    /// For each pair, a bit for each byte that it gives.
    masks: [[u64; MAX_COUNT / 2]; MAX_COUNT],
}

impl Pattern {
    fn get(joins: bool, count: usize, size: usize) -> &'static Pattern {
        static KNOWN: [[[OnceLock<Box<Pattern>>; 4]; MAX_COUNT - 1]; 2] =
            [const { [const { [const { OnceLock::new() }; 4] }; MAX_COUNT - 1] }; 2];
        KNOWN[usize::from(joins)][count - 2][size.ilog2() as usize].get_or_init(|| {
            let mut pattern = Box::new(Pattern { indices: [[0; VECTOR]; MAX_COUNT], masks: Default::default() });
            for joined in 0..count * VECTOR {
                let parted = joined / size % count * VECTOR + joined / size / count * size + joined % size;
                let (from, to) = if joins { (parted, joined) } else { (joined, parted) };
                pattern.indices[to / VECTOR][to % VECTOR] = (from % (2 * VECTOR)) as u8;
                pattern.masks[to / VECTOR][from / (2 * VECTOR)] |= 1 << (to % VECTOR);
            }
            pattern
        })
    }
}

pub struct Channels {
    count: usize,
    /// The bytes in one channel.
    bytes: usize,
    pattern: &'static Pattern,
    source: Side,
    target: Side,
}

/// Where the vectors for some pixels are.
#[derive(Clone, Copy)]
struct Side {
    /// How many bytes on they are for each byte of a channel.
    pace: usize,
    /// From one of the vectors to the next.
    gap: isize,
}

impl Channels {
    /// If the plane has whole pixels on one side, and on the other a run of at least a vector for each channel.
    #[inline]
    pub fn new(level: Level, rows: Axis, columns: Axis, size: usize) -> Option<Channels> {
        let (step, joins) = (size as isize, columns.len < rows.len);
        let (pixels, channels) = if joins { (rows, columns) } else { (columns, rows) };
        let (count, bytes) = (channels.len, pixels.len * size);
        let joined = Side { pace: count, gap: VECTOR as isize };
        let (source, target) = match joins {
            true => (Side { pace: 1, gap: channels.from }, joined),
            false => (joined, Side { pace: 1, gap: channels.to }),
        };
        let fits = matches!(level, Level::Avx512(_))
            && (2..=MAX_COUNT).contains(&count)
            && bytes >= VECTOR
            && (pixels.from, pixels.to) == (source.pace as isize * step, target.pace as isize * step)
            && step == if joins { channels.to } else { channels.from };
        fits.then(|| Channels { count, bytes, pattern: Pattern::get(joins, count, size), source, target })
    }

    /// # Safety
    /// The plane that starts at these addresses is in bounds on both sides, and the two sides do not overlap.
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8) {
        // SAFETY: `new` saw AVX-512, which as a level includes its byte permutes, and the count is the plane's.
        unsafe {
            match self.count {
                2 => self.copy_as::<2>(from, to),
                3 => self.copy_as::<3>(from, to),
                4 => self.copy_as::<4>(from, to),
                5 => self.copy_as::<5>(from, to),
                6 => self.copy_as::<6>(from, to),
                7 => self.copy_as::<7>(from, to),
                _ => self.copy_as::<8>(from, to),
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi")]
    unsafe fn copy_as<const N: usize>(&self, from: *const u8, to: *mut u8) {
        let Channels { source, target, pattern, .. } = *self;
        let (mut next, last) = (0, self.bytes - VECTOR);
        let mut vectors = [_mm512_setzero_si512(); N];
        while next < last + VECTOR {
            let at = next.min(last);
            // SAFETY: each turn covers a vector of each channel. The last overlaps the one before, to stay in the plane.
            unsafe {
                for (k, vector) in vectors.iter_mut().enumerate() {
                    let from = from.add(at * source.pace).offset(k as isize * source.gap);
                    *vector = _mm512_loadu_epi8(from.cast());
                }
                for k in 0..N {
                    let indices = _mm512_loadu_epi8(pattern.indices[k].as_ptr().cast());
                    let mut result = _mm512_permutex2var_epi8(vectors[0], indices, vectors[1]);
                    for (pair, &mask) in vectors.chunks(2).zip(&pattern.masks[k]).skip(1) {
                        result = match *pair {
                            [a, b] => _mm512_mask_blend_epi8(mask, result, _mm512_permutex2var_epi8(a, indices, b)),
                            _ => _mm512_mask_permutexvar_epi8(result, mask, indices, pair[0]),
                        };
                    }
                    _mm512_storeu_epi8(to.add(at * target.pace).offset(k as isize * target.gap).cast(), result);
                }
            }
            next += VECTOR;
        }
    }
}
