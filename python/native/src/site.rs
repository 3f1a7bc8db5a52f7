//! The place in the user's program from which a call is made.

use oxccl_core::raw::Settings;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

/// The packages through which a user's call passes on its way here.
const LIBRARIES: [&str; 3] = ["oxccl", "torch", "contextlib"];

#[inline]
pub fn is_wanted() -> bool {
    Settings::get().is_ok_and(|settings| settings.notes_call_sites)
}

/// The file and line of the innermost caller outside oxccl and PyTorch, if `OXCCL_CALL_SITES` asks for it.
#[pyfunction]
pub fn call_site(py: Python<'_>) -> String {
    // A thread of autograd's has no such caller.
    if is_wanted() { find(py).unwrap_or_default() } else { String::new() }
}

fn find(py: Python<'_>) -> PyResult<String> {
    let mut frame = py.import(intern!(py, "sys"))?.call_method0(intern!(py, "_getframe"))?;
    while is_in_library(&frame).unwrap_or(false) {
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
    let path = frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_filename"))?;
    let path = path.cast::<PyString>()?.to_string_lossy();
    Ok(format!("{}:{}", path.rsplit('/').next().unwrap_or_default(), frame.getattr(intern!(py, "f_lineno"))?))
}

fn is_in_library(frame: &Bound<'_, PyAny>) -> PyResult<bool> {
    let module = frame.getattr(intern!(frame.py(), "f_globals"))?.get_item(intern!(frame.py(), "__name__"))?;
    Ok(module.cast::<PyString>()?.to_str()?.split('.').next().is_some_and(|package| LIBRARIES.contains(&package)))
}
