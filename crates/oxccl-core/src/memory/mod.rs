//! Callers' memory that peers map: windows and registered buffers.

pub mod allocation;
pub mod buffers;
pub mod retirements;
pub mod windows;
