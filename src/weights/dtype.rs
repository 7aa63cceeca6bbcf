//! `DType`, the type of a tensor's values.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

macro_rules! dtypes {
    ($($variant:ident $name:literal $in_safetensors:literal $size:literal,)+) => {
        /// The type of a tensor's values, which are little-endian. It prints and parses as PyTorch names it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)+
        }

        /// Each type with its name, its name in a safetensors file, and its size.
        const TABLE: &[(DType, &str, &str, u64)] =
            &[$((DType::$variant, $name, $in_safetensors, $size),)+];
    };
}

dtypes! {
    Bool "bool" "BOOL" 1,
    U8 "uint8" "U8" 1,
    U16 "uint16" "U16" 2,
    U32 "uint32" "U32" 4,
    U64 "uint64" "U64" 8,
    I8 "int8" "I8" 1,
    I16 "int16" "I16" 2,
    I32 "int32" "I32" 4,
    I64 "int64" "I64" 8,
    F16 "float16" "F16" 2,
    BF16 "bfloat16" "BF16" 2,
    F32 "float32" "F32" 4,
    F64 "float64" "F64" 8,
    C32 "complex32" "C32" 4,
    C64 "complex64" "C64" 8,
    C128 "complex128" "C128" 16,
    F8E4M3 "float8_e4m3fn" "F8_E4M3" 1,
    F8E4M3Fnuz "float8_e4m3fnuz" "F8_E4M3FNUZ" 1,
    F8E5M2 "float8_e5m2" "F8_E5M2" 1,
    F8E5M2Fnuz "float8_e5m2fnuz" "F8_E5M2FNUZ" 1,
    F8E8M0 "float8_e8m0fnu" "F8_E8M0" 1,
    F4E2M1x2 "float4_e2m1fn_x2" "F4" 1,
}

impl DType {
    /// The bytes of one value.
    pub fn size(self) -> u64 {
        TABLE[self as usize].3
    }

    /// Its name in PyTorch and NumPy.
    pub fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    pub(super) fn from_safetensors(name: &str) -> Option<Self> {
        TABLE.iter().find(|row| row.2 == name).map(|row| row.0)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = TABLE.iter().find(|row| row.1.eq_ignore_ascii_case(name.trim()));
        let unknown = || Error::unsupported(format!("the type {name:?} is not supported"));
        found.map(|row| row.0).ok_or_else(unknown)
    }
}
