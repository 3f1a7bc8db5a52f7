//! The settings, as NCCL's parameters. They are read once, so every string lives as long as the process.

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use oxccl_core::raw::{self, Settings};

use crate::boundary::{guarded, guarded_or};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::pointer::{In, Out};

/// The handle of the first parameter.
const FIRST_HANDLE: usize = 0x0c00_0000;

struct Parameter {
    key: CString,
    value: CString,
}

impl Parameter {
    fn all() -> Result<&'static [Self]> {
        static ALL: LazyLock<Result<Vec<Parameter>>> = LazyLock::new(|| {
            let (settings, for_c) = (Settings::get()?, |text: &str| CString::new(text).unwrap_or_default());
            let parameter =
                |&key: &&str| Parameter { key: for_c(key), value: for_c(&raw::setting_text(settings, key)) };
            Ok(Settings::VARIABLES.iter().map(parameter).collect())
        });
        ALL.as_deref().map_err(Clone::clone)
    }

    fn handle(key: In<c_char>) -> Result<Handle> {
        let key = key.text().ok_or_else(|| Error::argument("key is null or empty"))?;
        let index = Settings::VARIABLES.iter().position(|&variable| variable == key);
        Ok(Handle(
            FIRST_HANDLE + index.ok_or_else(|| Error::argument(format!("key {key:?} is not a setting of oxccl")))?,
        ))
    }

    fn find(handle: Handle) -> Result<&'static Self> {
        let found = Self::all()?.get(handle.0.wrapping_sub(FIRST_HANDLE));
        found.ok_or_else(|| Error::argument(format!("h ({handle}) is not from ncclParamBind")))
    }

    fn number<T: std::str::FromStr>(&self) -> Result<T> {
        let (Self { key, value }, kind) = (self, std::any::type_name::<T>());
        value
            .to_string_lossy()
            .parse()
            .map_err(|_| Error::argument(format!("{key:?} is {value:?}, which is no {kind}")))
    }
}

macro_rules! numbers {
    ($($name:ident: $type:ty),*) => {$(
        export!(fn $name(handle: Handle, out: Out<$type>) {
            out.set("out", Parameter::find(handle)?.number()?)
        });
    )*};
}

numbers!(ncclParamGetI8: i8, ncclParamGetI16: i16, ncclParamGetI32: i32, ncclParamGetI64: i64);
numbers!(ncclParamGetU8: u8, ncclParamGetU16: u16, ncclParamGetU32: u32, ncclParamGetU64: u64);

export! {
    fn ncclParamBind(out: Out<Handle>, key: In<c_char>) {
        out.set("out", Parameter::handle(key)?)
    }

    fn ncclParamGetStr(handle: Handle, out: Out<*const c_char>) {
        out.set("out", Parameter::find(handle)?.value.as_ptr())
    }

    fn ncclParamGet(handle: Handle, out: Out<u8>, room: c_int, len: Out<c_int>) {
        let parameter = Parameter::find(handle)?;
        let number = parameter.number().map(i64::to_ne_bytes);
        let bytes = number.as_ref().map_or(parameter.value.as_bytes_with_nul(), |number| number);
        len.set("len", bytes.len() as c_int)?;
        if room < bytes.len() as c_int {
            return Err(Error::range("maxLen", room, format_args!("at least {}", bytes.len())));
        }
        bytes.iter().enumerate().try_for_each(|(index, &byte)| out.set_nth("out", index, byte))
    }

    fn ncclParamGetParameter(key: In<c_char>, value: Out<*const c_char>, len: Out<c_int>) {
        let text = &Parameter::find(Parameter::handle(key)?)?.value;
        value.set("value", text.as_ptr())?;
        len.set("valueLen", text.count_bytes() as c_int)
    }

    fn ncclParamGetAllParameterKeys(table: Out<*const usize>, len: Out<c_int>) {
        let (parameters, address) = (Parameter::all()?, |parameter: &Parameter| parameter.key.as_ptr() as usize);
        let keys = KEYS.get_or_init(|| parameters.iter().map(address).collect());
        table.set("table", keys.as_ptr())?;
        len.set("tableLen", keys.len() as c_int)
    }
}

static KEYS: std::sync::OnceLock<Vec<usize>> = std::sync::OnceLock::new();

export!(plain fn ncclParamDumpAll() -> () {
    guarded_or("ncclParamDumpAll", (), || {
        for Parameter { key, value } in Parameter::all()? {
            // The program asked for these lines, so they show at the default level.
            raw::logged(|| tracing::warn!("{}={}", key.to_string_lossy(), value.to_string_lossy()));
        }
        Ok(())
    })
});

/// Exports NCCL's deprecated request to read the logging variables again, which has no way to fail.
macro_rules! reset_logging {
    ($($name:ident),*) => {$(
        export!(plain fn $name() -> () {
            guarded(stringify!($name), || {
                raw::logged(|| tracing::info!("{} is ignored: oxccl reads its settings once", stringify!($name)));
                Ok(())
            });
        });
    )*};
}

reset_logging!(ncclResetDebugInit, ncclResetDebugInitInternal);
