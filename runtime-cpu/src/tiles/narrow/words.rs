//! Vectors of 32-bit words. A word is a float, an integer, or several narrow operands.

use pleach_graph::f16;

/// Whether dot products take both their operands as signed bytes. Arm's have no mixed form before
/// i8mm.
pub(super) const BOTH_SIGNED: bool = cfg!(target_arch = "aarch64");

/// Proof that the processor has some vectors, and what narrow tiles do with them.
pub(super) trait Words: Copy {
    type Vector: Copy;
    /// The words in a vector.
    const LEN: usize;
    /// The vectors across a panel.
    const VECTORS: usize;
    /// The most rows of a tile.
    const ROWS: usize;

    /// Calls `body`, which must be inlined, with these vectors' instructions enabled.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, word: u32) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn shift_right(self, a: Self::Vector, bits: u32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The sum of the integers.
    fn total(self, a: Self::Vector) -> i32;

    fn to_floats(self, a: Self::Vector) -> Self::Vector;
    fn add_floats(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_floats(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c` on floats.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// `sums`, plus the products of the operands in each word. Unless the vectors are for floats,
    /// those of `right` are unsigned bytes and those of `left` signed ones, or else [`BOTH_SIGNED`].
    fn dot(self, sums: Self::Vector, right: Self::Vector, left: Self::Vector) -> Self::Vector;

    /// The same, if `right` has only 4 bits of each byte.
    #[inline(always)]
    fn dot_nibbles(
        self,
        sums: Self::Vector,
        right: Self::Vector,
        left: Self::Vector,
    ) -> Self::Vector {
        self.dot(sums, right, left)
    }

    /// The same for pairs of `i16`s.
    fn dot_pairs(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// The entries of `table` that the low byte of each word picks.
    #[inline(always)]
    fn look_up(self, table: &[u32; 256], codes: Self::Vector) -> Self::Vector {
        each_word(self, codes, |code| table[code as u8 as usize])
    }

    /// The same for the low 4 bits of each word.
    #[inline(always)]
    fn look_up_nibbles(self, table: &[u32; 256], codes: Self::Vector) -> Self::Vector {
        self.look_up(table, self.and(codes, self.splat(0xF)))
    }

    /// The entries of `table` that the bytes pick, each of which is below 16.
    #[inline(always)]
    fn look_up_bytes(self, table: &[u8; 16], codes: Self::Vector) -> Self::Vector {
        let level = |code: u8| table[usize::from(code & 0xF)];
        each_word(self, codes, |codes| u32::from_ne_bytes(codes.to_ne_bytes().map(level)))
    }

    /// # Safety
    /// A vector's worth must be readable at `from`.
    #[inline(always)]
    unsafe fn load<T>(self, from: *const T) -> Self::Vector {
        // SAFETY: the caller vouches for the memory, and any bits are a vector.
        unsafe { from.cast::<Self::Vector>().read_unaligned() }
    }

    /// # Safety
    /// A vector's worth must be writable at `to`.
    #[inline(always)]
    unsafe fn store<T>(self, vector: Self::Vector, to: *mut T) {
        // SAFETY: the caller vouches for the memory.
        unsafe { to.cast::<Self::Vector>().write_unaligned(vector) }
    }

    /// An `f16` for each word, as a float.
    ///
    /// # Safety
    /// That many must be readable at `from`.
    unsafe fn load_halves(self, from: *const f16) -> Self::Vector;

    /// A byte for each word, as an integer.
    ///
    /// # Safety
    /// That many must be readable at `from`.
    unsafe fn load_bytes(self, from: *const u8, are_signed: bool) -> Self::Vector;

    #[inline(always)]
    fn splat_float(self, float: f32) -> Self::Vector {
        self.splat(float.to_bits())
    }
}

/// The same bits as another kind of vector.
#[inline(always)]
pub(super) fn cast<A: Copy, B: Copy>(vector: A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: it is only given vectors, for which any bits will do.
    unsafe { std::mem::transmute_copy(&vector) }
}

/// `function` of each word of `vector`, in a loop that the compiler may turn into vectors again.
#[inline(always)]
pub(super) fn each_word<S: Words>(
    simd: S,
    vector: S::Vector,
    function: impl Fn(u32) -> u32,
) -> S::Vector {
    let mut words = [0; 16];
    const { assert!(S::LEN <= 16) };
    // SAFETY: the array holds a vector.
    unsafe {
        simd.store(vector, words.as_mut_ptr());
        words[..S::LEN].iter_mut().for_each(|word| *word = function(*word));
        simd.load(words.as_ptr())
    }
}

/// Arrays, which any processor has and the compiler may turn into vectors. Their dot products are
/// of bytes, or of `bf16`s.
#[derive(Clone, Copy)]
pub(super) struct Portable<const BF16: bool>;

type Four = [u32; 4];

#[inline(always)]
fn each(word: impl Fn(usize) -> u32) -> Four {
    [word(0), word(1), word(2), word(3)]
}

#[inline(always)]
fn on_floats(a: Four, b: Four, op: impl Fn(f32, f32) -> f32) -> Four {
    each(|at| op(f32::from_bits(a[at]), f32::from_bits(b[at])).to_bits())
}

impl<const BF16: bool> Words for Portable<BF16> {
    type Vector = Four;
    const LEN: usize = 4;
    const VECTORS: usize = 4;
    const ROWS: usize = 2;

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, word: u32) -> Four {
        [word; 4]
    }

    #[inline(always)]
    fn and(self, a: Four, b: Four) -> Four {
        each(|at| a[at] & b[at])
    }

    #[inline(always)]
    fn xor(self, a: Four, b: Four) -> Four {
        each(|at| a[at] ^ b[at])
    }

    #[inline(always)]
    fn shift_right(self, a: Four, bits: u32) -> Four {
        each(|at| a[at] >> bits)
    }

    #[inline(always)]
    fn add(self, a: Four, b: Four) -> Four {
        each(|at| a[at].wrapping_add(b[at]))
    }

    #[inline(always)]
    fn total(self, a: Four) -> i32 {
        a.into_iter().fold(0, u32::wrapping_add) as i32
    }

    #[inline(always)]
    fn to_floats(self, a: Four) -> Four {
        each(|at| (a[at] as i32 as f32).to_bits())
    }

    #[inline(always)]
    fn add_floats(self, a: Four, b: Four) -> Four {
        on_floats(a, b, |a, b| a + b)
    }

    #[inline(always)]
    fn mul_floats(self, a: Four, b: Four) -> Four {
        on_floats(a, b, |a, b| a * b)
    }

    #[inline(always)]
    fn mul_add(self, a: Four, b: Four, c: Four) -> Four {
        self.add_floats(self.mul_floats(a, b), c)
    }

    #[inline(always)]
    fn dot(self, sums: Four, right: Four, left: Four) -> Four {
        if BF16 {
            let half = |words: Four, bits| each(|at| words[at] >> bits << 16);
            let sums = self.mul_add(half(right, 0), half(left, 0), sums);
            return self.mul_add(half(right, 16), half(left, 16), sums);
        }
        let term = |at: usize, byte: u32| {
            let (right, left) = ((right[at] >> (8 * byte)) as u8, (left[at] >> (8 * byte)) as i8);
            i32::from(left) * if BOTH_SIGNED { i32::from(right as i8) } else { right.into() }
        };
        each(|at| {
            sums[at].wrapping_add_signed(term(at, 0) + term(at, 1) + term(at, 2) + term(at, 3))
        })
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Four, a: Four, b: Four) -> Four {
        let term =
            |at: usize, bits| i32::from((a[at] >> bits) as i16) * i32::from((b[at] >> bits) as i16);
        each(|at| sums[at].wrapping_add_signed(term(at, 0)).wrapping_add_signed(term(at, 16)))
    }

    #[inline(always)]
    unsafe fn load_halves(self, from: *const f16) -> Four {
        // SAFETY: the caller vouches for the memory.
        each(|at| unsafe { *from.add(at) }.to_f32().to_bits())
    }

    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8, are_signed: bool) -> Four {
        // SAFETY: the caller vouches for the memory.
        let byte = |at| unsafe { *from.add(at) };
        each(|at| if are_signed { byte(at) as i8 as u32 } else { byte(at).into() })
    }
}
