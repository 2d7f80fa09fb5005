//! Macros that define a C item and record it for the check against the headers.

/// A nullable pointer to a C function.
macro_rules! c_fn {
    (($($argument:ty),*) $(-> $result:ty)?) => { Option<unsafe extern "C" fn($($argument),*) $(-> $result)?> };
}

/// Defines structures and unions of integers and pointers, whose default is all zeros.
/// `= "..."` gives the C spelling of a type, and `as "..."` that of a member, where it differs.
macro_rules! c_types {
    ($($(#[$note:meta])* $kind:ident $name:ident $(= $c_type:literal)? {
        $($field:ident $(as $c_field:literal)?: $type:ty,)*
    })*) => {
        $(
            $(#[$note])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name { $(pub $field: $type,)* }

            #[allow(unsafe_code)]
            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every member is an integer, a nullable pointer or an aggregate of them.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(crate) const LAYOUTS: &[crate::header_check::Layout] = &[$(crate::header_check::Layout {
            c_type: [$($c_type,)? concat!(stringify!($kind), " ", stringify!($name))][0],
            size: size_of::<$name>(),
            members: &[$((
                [$($c_field,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
            ),)*],
        },)*];
    };
}

/// Defines groups of constants; each group has one type.
macro_rules! c_constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(crate) const VALUES: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}
