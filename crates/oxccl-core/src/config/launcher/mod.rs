//! What the program that started this process says of its place in the job.

mod id;
mod pmi;
mod pmix;
mod torch_store;
mod variables;

pub use self::variables::{global_rank, job_size, place, size_variables};
