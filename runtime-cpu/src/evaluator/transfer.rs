//! Loads and stores, lane by lane.

use half::{bf16, f16};
use pleach_graph::DType;

use super::invocation::{Handler, Operands};
use super::lanewise::fill;
use crate::vector_ir::{GROUP, Lanes};

/// How elements are held in memory.
trait Stored: Copy {
    type Lane: Copy + Default;

    fn widen(self) -> Self::Lane;
    fn narrow(lane: Self::Lane) -> Self;
}

macro_rules! stored {
    ($($rust:ty as $lane:ty: |$own:ident| $widen:expr, |$wide:ident| $narrow:expr;)*) => {$(
        impl Stored for $rust {
            type Lane = $lane;

            #[inline(always)]
            fn widen(self) -> $lane {
                let $own = self;
                $widen
            }

            #[inline(always)]
            fn narrow($wide: $lane) -> Self {
                $narrow
            }
        }
    )*};
}

stored! {
    i64 as i64: |own| own, |lane| lane;
    i32 as i32: |own| own, |lane| lane;
    i16 as i32: |own| own.into(), |lane| lane as i16;
    u16 as i32: |own| own.into(), |lane| lane as u16;
    i8 as i32: |own| own.into(), |lane| lane as i8;
    u8 as i32: |own| own.into(), |lane| lane as u8;
    f16 as f32: |own| own.to_f32(), |lane| f16::from_f32(lane);
    bf16 as u32: |own| u32::from(own.to_bits()) << 16, |lane| bf16::from_bits((lane >> 16) as u16);
}

macro_rules! with_stored {
    ($dtype:expr, $function:ident($lanes:expr)) => {
        match $dtype {
            DType::F64 | DType::I64 | DType::U64 => $function::<i64>($lanes),
            DType::F32 | DType::I32 | DType::U32 => $function::<i32>($lanes),
            DType::F16 => $function::<f16>($lanes),
            DType::BF16 => $function::<bf16>($lanes),
            DType::I16 => $function::<i16>($lanes),
            DType::U16 => $function::<u16>($lanes),
            DType::I8 => $function::<i8>($lanes),
            DType::U8 | DType::Bool => $function::<u8>($lanes),
            other => unreachable!("{other} has no lanes"),
        }
    };
}

pub(super) fn load(dtype: DType, lanes: Lanes) -> Handler {
    with_stored!(dtype, load_as(lanes))
}

pub(super) fn store(dtype: DType, lanes: Lanes) -> Handler {
    with_stored!(dtype, store_as(lanes))
}

fn load_as<T: Stored>(lanes: Lanes) -> Handler {
    match lanes {
        Lanes::Strided { stride: 0, .. } => |on| {
            // SAFETY: the lanes reach this element.
            fill(on, unsafe { on.memory.cast::<T>().read() }.widen());
        },
        Lanes::Strided { stride: 1, .. } => |on| adjacent(on, Load::<T>::new(on)),
        Lanes::Masked(_) => |on| masked(on, Load::<T>::new(on)),
        Lanes::Strided { .. } => |on| strided(on, Load::<T>::new(on)),
        Lanes::Scattered { .. } => |on| scattered(on, Load::<T>::new(on)),
    }
}

fn store_as<T: Stored>(lanes: Lanes) -> Handler {
    match lanes {
        Lanes::Strided { stride: 1, .. } => |on| adjacent(on, Store::<T>::new(on)),
        Lanes::Masked(_) => |on| masked(on, Store::<T>::new(on)),
        Lanes::Strided { .. } => |on| strided(on, Store::<T>::new(on)),
        Lanes::Scattered { .. } => |on| scattered(on, Store::<T>::new(on)),
    }
}

/// A direction in which elements move.
///
/// # Safety
/// For each method: the lanes must be the vector's, and the elements ones that those lanes reach.
trait Mover: Copy {
    /// Moves `N` lanes from `lane` on, to or from as many elements from `element` on.
    unsafe fn carry<const N: usize>(self, lane: usize, element: isize);

    /// Deals with a lane whose mask is clear.
    unsafe fn skip(self, _lane: usize) {}
}

#[derive(Clone, Copy)]
struct Load<T: Stored>(*mut T::Lane, *const T);

#[derive(Clone, Copy)]
struct Store<T: Stored>(*const T::Lane, *mut T);

impl<T: Stored> Load<T> {
    fn new(on: &Operands<'_>) -> Self {
        Self(on.result(), on.memory.cast())
    }
}

impl<T: Stored> Store<T> {
    fn new(on: &Operands<'_>) -> Self {
        Self(on.input(0), on.memory.cast())
    }
}

impl<T: Stored> Mover for Load<T> {
    #[inline(always)]
    unsafe fn carry<const N: usize>(self, lane: usize, element: isize) {
        // SAFETY: the caller's promise.
        unsafe {
            let elements = self.1.wrapping_offset(element).cast::<[T; N]>().read();
            for (offset, element) in elements.iter().enumerate() {
                self.0.add(lane + offset).write(element.widen());
            }
        }
    }

    #[inline(always)]
    unsafe fn skip(self, lane: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.add(lane).write(Default::default()) }
    }
}

impl<T: Stored> Mover for Store<T> {
    #[inline(always)]
    unsafe fn carry<const N: usize>(self, lane: usize, element: isize) {
        // SAFETY: the caller's promise.
        unsafe {
            let lanes = self.0.add(lane).cast::<[T::Lane; N]>().read();
            for (offset, &lane) in lanes.iter().enumerate() {
                self.1.wrapping_offset(element).add(offset).write(T::narrow(lane));
            }
        }
    }
}

fn adjacent(on: &Operands<'_>, mover: impl Mover) {
    let lanes = on.lanes();
    on.for_each_group(
        #[inline(always)]
        // SAFETY: only the lanes that are counted move.
        move |first| unsafe {
            if first + GROUP <= lanes {
                return mover.carry::<GROUP>(first, first as isize);
            }
            for lane in first..lanes {
                mover.carry::<1>(lane, lane as isize);
            }
        },
    );
}

fn masked(on: &Operands<'_>, mover: impl Mover) {
    let (lanes, mask) = (on.lanes(), on.groups::<i32>(1));
    on.for_each_group(
        #[inline(always)]
        // SAFETY: a mask has whole groups, and only the lanes that it selects move.
        move |first| unsafe {
            let (mask, mut all) = (mask.at(first), -1);
            for lane in &mask {
                all &= lane;
            }
            if first + GROUP <= lanes && all < 0 {
                return mover.carry::<GROUP>(first, first as isize);
            }
            for (lane, is_set) in (first..lanes).zip(mask) {
                if is_set < 0 { mover.carry::<1>(lane, lane as isize) } else { mover.skip(lane) }
            }
        },
    );
}

fn strided(on: &Operands<'_>, mover: impl Mover) {
    let stride = on.word() as isize;
    for lane in 0..on.lanes() {
        // SAFETY: these are the elements that the lanes reach.
        unsafe { mover.carry::<1>(lane, lane as isize * stride) }
    }
}

fn scattered(on: &Operands<'_>, mover: impl Mover) {
    let (mask, offsets) = (on.input::<i32>(1), on.input::<i32>(2));
    for lane in 0..on.lanes() {
        // SAFETY: the mask and offsets have these lanes, and say which elements the lanes reach.
        unsafe {
            match mask.add(lane).read() {
                0 => mover.skip(lane),
                _ => mover.carry::<1>(lane, offsets.add(lane).read() as isize),
            }
        }
    }
}
