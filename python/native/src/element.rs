//! The types of arrays' elements, as DLPack and the buffer protocol name them.

use oxccl_core::raw::{DataType, Op};

/// DLPack's `DLDataType`, which also describes the elements of buffers here.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Element {
    code: u8,
    bits: u8,
    lanes: u16,
}

const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const OPAQUE: u8 = 3;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;
const FLOAT8_E4M3FN: u8 = 10;
const FLOAT8_E4M3FNUZ: u8 = 11;
const FLOAT8_E5M2: u8 = 12;
const FLOAT8_E5M2FNUZ: u8 = 13;

/// The types that can be reduced, each with the type that the engines take it for.
const REDUCIBLE: [(&str, Element, DataType); 17] = [
    ("float32", Element::new(FLOAT, 32), DataType::F32),
    ("float64", Element::new(FLOAT, 64), DataType::F64),
    ("float16", Element::new(FLOAT, 16), DataType::F16),
    ("bfloat16", Element::new(BFLOAT, 16), DataType::Bf16),
    ("float8_e4m3fn", Element::new(FLOAT8_E4M3FN, 8), DataType::F8E4M3),
    ("float8_e5m2", Element::new(FLOAT8_E5M2, 8), DataType::F8E5M2),
    ("float8_e4m3fnuz", Element::new(FLOAT8_E4M3FNUZ, 8), DataType::F8E4M3),
    ("float8_e5m2fnuz", Element::new(FLOAT8_E5M2FNUZ, 8), DataType::F8E5M2),
    ("int8", Element::new(INT, 8), DataType::I8),
    ("uint8", Element::new(UINT, 8), DataType::U8),
    ("int32", Element::new(INT, 32), DataType::I32),
    ("uint32", Element::new(UINT, 32), DataType::U32),
    ("int64", Element::new(INT, 64), DataType::I64),
    ("uint64", Element::new(UINT, 64), DataType::U64),
    ("complex64", Element::new(COMPLEX, 64), DataType::F32),
    ("complex128", Element::new(COMPLEX, 128), DataType::F64),
    ("bool", Element::new(BOOL, 8), DataType::U8),
];

impl Element {
    /// Records, strings, and numbers in a foreign byte order.
    const BYTES: Self = Self::new(OPAQUE, 8);

    const fn new(code: u8, bits: u8) -> Self {
        Self { code, bits, lanes: 1 }
    }

    pub fn named(name: &str) -> Option<Self> {
        REDUCIBLE.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    pub fn names() -> String {
        REDUCIBLE.map(|entry| entry.0).join(", ")
    }

    /// From a format of the `struct` module. None if it holds pointers to Python objects.
    #[inline]
    pub fn of_format(format: &[u8], bytes: usize) -> Option<Self> {
        let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let has_native_order = format.first().is_some_and(|first| [b'@', b'=', native].contains(first));
        let code = match &format[usize::from(has_native_order)..] {
            [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => INT,
            [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => UINT,
            [b'e' | b'f' | b'd'] => FLOAT,
            [b'Z', b'f' | b'd'] => COMPLEX,
            [b'?'] => BOOL,
            // The names of a record's fields stand between colons.
            _ if format.split(|&byte| byte == b':').step_by(2).any(|part| part.contains(&b'O')) => return None,
            _ => return Some(Self::BYTES),
        };
        Some(u8::try_from(8 * bytes).map_or(Self::BYTES, |bits| Self::new(code, bits)))
    }

    /// None if elements share bytes.
    #[inline]
    pub fn bytes(self) -> Option<usize> {
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        bits.is_multiple_of(8).then_some(bits / 8)
    }

    #[inline]
    fn number(self) -> Option<DataType> {
        REDUCIBLE.iter().find(|entry| entry.1 == self).map(|entry| entry.2)
    }

    /// What it travels as when it is only copied.
    #[inline]
    pub fn carrier(self) -> DataType {
        self.number().unwrap_or(DataType::U8)
    }

    /// The type that it is, if the engines know it.
    pub fn real(self) -> Option<DataType> {
        self.number().filter(|_| !self.is_complex())
    }

    #[inline]
    pub fn is_complex(self) -> bool {
        self.code == COMPLEX
    }

    /// For fp8, whether it is of the FNUZ kind.
    #[inline]
    pub fn is_fnuz(self) -> Option<bool> {
        (FLOAT8_E4M3FN..=FLOAT8_E5M2FNUZ)
            .contains(&self.code)
            .then_some(matches!(self.code, FLOAT8_E4M3FNUZ | FLOAT8_E5M2FNUZ))
    }

    /// The operator on its carrier that reduces it with `op`, if there is one.
    #[inline]
    pub fn reduction(self, op: Op) -> Option<Op> {
        self.number()?;
        match (self.code, op) {
            (BOOL, Op::Sum) => Some(Op::Max),
            (BOOL, Op::Avg) | (COMPLEX, Op::Prod | Op::Max | Op::Min) => None,
            _ => Some(op),
        }
    }

    /// Its type string in NumPy's array interface, if it has one.
    pub fn numpy_name(self) -> Option<String> {
        let kinds = [(INT, 'i'), (UINT, 'u'), (FLOAT, 'f'), (COMPLEX, 'c'), (BOOL, 'b')];
        kinds.iter().find(|kind| kind.0 == self.code).map(|kind| format!("={}{}", kind.1, self.bits / 8))
    }
}
