//! Methods for a type whose values prove that the processor has some features.

/// The method `enable`, which runs a closure with these features.
macro_rules! enable {
    ($($feature:tt),*) => {
        #[inline(always)]
        fn enable<R>(self, body: impl FnOnce() -> R) -> R {
            #[inline]
            $(#[target_feature(enable = $feature)])*
            fn with_features<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
            // SAFETY: `self` proves the features.
            unsafe { with_features(body) }
        }
    };
}

/// Methods whose bodies are intrinsics that touch no memory. A type that is left out is `Self::Vector`.
macro_rules! in_registers {
    (@or_vector) => { Self::Vector };
    (@or_vector $ty:ty) => { $ty };
    ($(fn $name:ident($($argument:ident $(: $ty:ty)?),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(
            self, $($argument: in_registers!(@or_vector $($ty)?)),*
        ) -> in_registers!(@or_vector $($result)?) {
            // SAFETY: `self` proves the features.
            unsafe { $body }
        }
    )*};
}

pub(super) use {enable, in_registers};
