//! `oxccl._native`: the communicator for Python, on the arrays of any library.

mod array;
mod buffer;
mod call;
mod collectives;
mod communicator;
mod detached;
mod dlpack;
mod element;
mod error;
mod exchange;
mod experts;
mod mail;
mod outcome;
mod script;
mod site;
mod steps;
mod waiting;
mod window;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use super::*;
    #[pymodule_export]
    use crate::collectives::{Collectives, Group};
    #[pymodule_export]
    use crate::communicator::{Communicator, ShownWait, new_stream, unique_id};
    #[pymodule_export]
    use crate::experts::ExpertBuffer;
    #[pymodule_export]
    use crate::mail::Mail;
    #[pymodule_export]
    use crate::outcome::Outcome;
    #[pymodule_export]
    use crate::script::Script;
    #[pymodule_export]
    use crate::site::call_site;
    #[pymodule_export]
    use crate::window::Window;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        oxccl_core::raw::interrupt_waits_with(waiting::is_interrupted);
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
