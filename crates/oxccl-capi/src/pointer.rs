//! Pointer arguments. Only C makes these types, and it vouches for any that is not null.
//!
//! Each method takes the argument's name, for the error.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use crate::error::{Error, Result};

/// The caller's place for a result, or for several in a row.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

// SAFETY: C vouches for the place until its call is complete, on whatever thread that is.
unsafe impl<T: Send> Send for Out<T> {}

impl<T> Out<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// The place of its first field.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }

    /// For a place that the caller need not give.
    pub fn offer(&self, value: T) {
        let _ = self.set("", value);
    }

    pub fn set(&self, name: &str, value: T) -> Result<()> {
        self.set_nth(name, 0, value)
    }

    /// C must have promised room for `index`.
    pub fn set_nth(&self, name: &str, index: usize, value: T) -> Result<()> {
        if self.0.is_null() {
            return Err(Error::null(name));
        }
        // SAFETY: C vouches for the place.
        unsafe { self.0.add(index).write_unaligned(value) };
        Ok(())
    }
}

/// One of the caller's values, or several in a row, to read during the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub const NULL: Self = Self(std::ptr::null());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Its first fields.
    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }

    pub fn address(self) -> usize {
        self.0.addr()
    }

    pub fn get(&self, name: &str) -> Result<T> {
        self.slice(name, 1).map(|values| values[0])
    }

    /// C must have promised `len` values.
    pub fn slice(&self, name: &str, len: usize) -> Result<&[T]> {
        match len {
            0 => Ok(&[]),
            _ if self.0.is_null() => Err(Error::null(name)),
            _ if !self.0.is_aligned() => Err(Error::argument(format!("{name} ({:p}) is not aligned", self.0))),
            // SAFETY: C vouches for the values.
            _ => Ok(unsafe { std::slice::from_raw_parts(self.0, len) }),
        }
    }
}

impl In<c_char> {
    /// The string, which is empty if it is null.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: C vouches for the string and its terminator.
        if self.is_null() { &[] } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }

    /// The string, unless it is null or empty.
    pub fn text(&self) -> Option<Cow<'_, str>> {
        Some(String::from_utf8_lossy(self.bytes())).filter(|text| !text.is_empty())
    }
}
