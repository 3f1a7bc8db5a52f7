//! Jobs of several processes whose ranks a test writes itself.

use std::ffi::OsStr;
use std::process::{Child, Stdio};
use std::{env, thread};

use oxccl::Config;
use oxccl_core::raw::{self, Call, Collective, DataType, Request};

use crate::support::{Finish, Outcome, oxccl};

/// A job of four processes, each of which runs the calling test again. It is ended when this is dropped.
pub struct Launched(pub Child);

impl Launched {
    /// In one of those processes, it runs `rank` instead.
    pub fn new(variables: &[(&str, &OsStr)], rank: fn(oxccl_core::Communicator)) -> Self {
        if env::var_os("OXCCL_RANK").is_some() {
            rank(oxccl_core::Communicator::from_env_with(Config::new().name("world")).unwrap());
            std::process::exit(0);
        }
        let mut command = oxccl("run -n 4 --grace 30 --");
        command.arg(env::current_exe().unwrap()).args(["--exact", thread::current().name().unwrap()]);
        Self(command.envs(variables.iter().copied()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    pub fn status(&self, words: &str) -> Outcome {
        oxccl(&format!("status --job {} {words}", self.0.id())).finish()
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

pub fn barrier(comm: &oxccl_core::Communicator, name: &str, site: &str) {
    raw::label_calls(comm, name, site).unwrap();
    let gpu = raw::gpu_of(comm).map(|gpu| (gpu, gpu.create_stream().unwrap()));
    let (call, stream) = (Call::new(Collective::Barrier, 0, DataType::U8), gpu.map(|(_, stream)| stream));
    // SAFETY: a barrier has no buffers, and the stream is this function's own.
    unsafe {
        raw::submit(comm, &Request::new(call, [].as_ptr(), [].as_mut_ptr(), stream)).unwrap();
        gpu.inspect(|&(gpu, stream)| gpu.synchronize(stream).and_then(|()| gpu.destroy_stream(stream)).unwrap());
    }
}
