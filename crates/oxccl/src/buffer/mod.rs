//! What calls take as buffers, and the loans that keep those alive and in order while a call runs.

pub mod streams;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop};
use oxccl_core::raw::Stream;
use smallvec::SmallVec;

use self::streams::{Join, Ordering, ordering};
use crate::{Element, Error, Result};

/// A buffer on loan.
#[derive(Clone, Copy)]
pub struct Lent {
    pub start: *mut u8,
    pub len: usize,
}

impl Lent {
    pub const NONE: Self = Self { start: std::ptr::null_mut(), len: 0 };

    /// From element `index` on.
    pub fn skip<T>(self, index: usize) -> Self {
        Self { start: self.start.wrapping_add(index * size_of::<T>()), len: self.len - index }
    }
}

/// One call's buffers. Dropping it, after the call is enqueued, tells cudarc that the stream uses them.
pub struct Loans<'a> {
    pub stream: Option<&'a CudaStream>,
    /// The call's stream, if that is not cudarc's.
    pub foreign_stream: Option<Stream>,
    pub has_foreign_buffer: bool,
    has_host_buffer: bool,
    /// These end ahead of the guards, which may mark the streams that they hold.
    joins: Vec<Join<'a>>,
    guards: SmallVec<[SyncOnDrop<'a>; 2]>,
}

impl<'a> Loans<'a> {
    /// Without a stream, a call on the GPU goes to the stream of its first buffer.
    #[inline]
    pub fn new(stream: Option<&'a CudaStream>) -> Self {
        Self {
            stream,
            foreign_stream: None,
            has_foreign_buffer: false,
            has_host_buffer: false,
            joins: Vec::new(),
            guards: SmallVec::new(),
        }
    }

    /// The call's stream, or none for a call on host memory.
    #[inline]
    pub fn raw_stream(&self) -> Result<Option<Stream>> {
        let refusal = match (self.stream, self.foreign_stream) {
            (None, None) if !self.has_foreign_buffer => return Ok(None),
            (None, None) => "a RawDeviceSlice needs a call in a stream",
            _ if self.has_host_buffer => "a call on the GPU cannot take a slice in host memory",
            // cudarc would not know that the call uses them.
            (Some(_), Some(_)) => "a call in a RawStream cannot take cudarc's buffers",
            (Some(stream), None) => return Ok(Some(Stream(stream.cu_stream() as usize))),
            (None, stream) => return Ok(stream),
        };
        Err(Error::argument(refusal))
    }

    #[inline]
    fn host<T>(&mut self, start: *const T, len: usize) -> Lent {
        self.has_host_buffer = true;
        Lent { start: start.cast_mut().cast(), len }
    }

    /// `address` is given the stream in which cudarc is to see the use.
    fn device(
        &mut self,
        (owner, len, is_read): (&'a CudaStream, usize, bool),
        address: impl FnOnce(&'a CudaStream) -> (u64, SyncOnDrop<'a>),
    ) -> Lent {
        let stream = *self.stream.get_or_insert(owner);
        let ordering = ordering(owner, stream, is_read);
        let (address, guard) = address(if ordering == Ordering::BothWait { owner } else { stream });
        if ordering == Ordering::BothWait {
            drop(Join(stream, owner));
        }
        self.joins.extend((ordering != Ordering::Given).then(|| Join(owner, stream)));
        self.guards.push(guard);
        Lent { start: address as *mut u8, len }
    }

    fn read<T>(&mut self, buffer: &'a impl DevicePtr<T>) -> Lent {
        self.device((buffer.stream(), buffer.len(), true), |stream| buffer.device_ptr(stream))
    }

    fn write<T>(&mut self, buffer: &'a mut impl DevicePtrMut<T>) -> Lent {
        // SAFETY: the buffer holds its stream by `Arc` and stays borrowed for 'a, so the stream stays where it is.
        let owner = unsafe { &*std::sync::Arc::as_ptr(buffer.stream()) };
        self.device((owner, buffer.len(), false), |stream| buffer.device_ptr_mut(stream))
    }
}

pub mod sealed {
    use super::{Lent, Loans};

    pub trait Buffer<T> {
        fn lend<'a>(&'a self, loans: &mut Loans<'a>) -> Lent;
    }

    pub trait BufferMut<T> {
        fn lend_mut<'a>(&'a mut self, loans: &mut Loans<'a>) -> Lent;
    }
}

/// Memory that a call can read: a slice, array, `Vec` or [`Window`](crate::Window); or cudarc's `CudaSlice`, `CudaView`
/// or `CudaViewMut`, or a [`DeviceWindow`](crate::DeviceWindow) or [`DeviceBuffer`](crate::DeviceBuffer); or a
/// [`RawDeviceSlice`](crate::RawDeviceSlice).
pub trait Buffer<T>: sealed::Buffer<T> {}
impl<T, B: sealed::Buffer<T> + ?Sized> Buffer<T> for B {}

/// Memory that a call can write: any [`Buffer`] but a `CudaView`.
///
#[doc = include_str!("misuse.md")]
pub trait BufferMut<T>: sealed::BufferMut<T> {}
impl<T, B: sealed::BufferMut<T> + ?Sized> BufferMut<T> for B {}

macro_rules! host_buffers {
    ($($type:ty $(where const $length:ident)?;)*) => {$(
        impl<T: Element $(, const $length: usize)?> sealed::Buffer<T> for $type {
            #[inline]
            fn lend<'a>(&'a self, loans: &mut Loans<'a>) -> Lent {
                loans.host(self.as_ptr(), self.len())
            }
        }
        impl<T: Element $(, const $length: usize)?> sealed::BufferMut<T> for $type {
            #[inline]
            fn lend_mut<'a>(&'a mut self, loans: &mut Loans<'a>) -> Lent {
                loans.host(self.as_mut_ptr(), self.len())
            }
        }
    )*};
}

host_buffers! { [T]; Vec<T>; Box<[T]>; [T; N] where const N; }

macro_rules! device_buffers {
    (read $($readable:ty),*; write $($writable:ty),*) => {
        $(impl<T: Element> sealed::Buffer<T> for $readable {
            fn lend<'a>(&'a self, loans: &mut Loans<'a>) -> Lent {
                loans.read(self)
            }
        })*
        $(impl<T: Element> sealed::BufferMut<T> for $writable {
            fn lend_mut<'a>(&'a mut self, loans: &mut Loans<'a>) -> Lent {
                loans.write(self)
            }
        })*
    };
}

device_buffers!(read CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>; write CudaSlice<T>, CudaViewMut<'_, T>);

/// Makes a type a buffer by lending a part of it.
macro_rules! lends {
    ($type:ty: |$this:ident| $part:expr) => {
        impl<T: Element> crate::buffer::sealed::Buffer<T> for $type {
            #[inline]
            fn lend<'a>(&'a self, loans: &mut crate::buffer::Loans<'a>) -> crate::buffer::Lent {
                let $this = self;
                $part.lend(loans)
            }
        }
        impl<T: Element> crate::buffer::sealed::BufferMut<T> for $type {
            #[inline]
            fn lend_mut<'a>(&'a mut self, loans: &mut crate::buffer::Loans<'a>) -> crate::buffer::Lent {
                let $this = self;
                $part.lend_mut(loans)
            }
        }
    };
}
pub(crate) use lends;
