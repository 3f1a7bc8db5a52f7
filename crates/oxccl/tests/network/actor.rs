//! A rank in a process of its own, which does what the test writes to it and answers with a line.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use oxccl::{Collectives, Communicator, Config, ErrorKind, Op, UniqueId};
use rustix::process::{Resource, Rlimit, setrlimit};

pub const ROLE: &str = "NETWORK_TEST_ROLE";

/// One for each address of the loopback interface.
static PORTS: LazyLock<usize> = LazyLock::new(|| 1 + usize::from(TcpListener::bind("[::1]:0").is_ok()));

pub struct Actor {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Actor {
    /// This program, to be an actor.
    pub fn command() -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(ROLE, "actor").env("OXCCL_DEVICE", "cpu").env("OXCCL_SETUP_TIMEOUT", "90");
        command.env("HOME", env!("CARGO_TARGET_TMPDIR"));
        command
    }

    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn tell(&mut self, order: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{order}").unwrap();
    }

    pub fn answer(&mut self) -> String {
        let mut line = String::new();
        assert!(self.answers.read_line(&mut line).unwrap() > 0, "the actor ended: {}", self.log());
        line.trim_end().replace('\t', "\n")
    }

    pub fn ask(&mut self, order: &str) -> String {
        self.tell(order);
        self.answer()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    fn entries(&self, folder: &str) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(format!("/proc/{}/{folder}", self.pid())).unwrap().flatten().map(|entry| entry.path())
    }

    /// What each is open on.
    pub fn descriptors(&self) -> Vec<PathBuf> {
        self.entries("fd").filter_map(|link| fs::read_link(link).ok()).collect()
    }

    /// Their names.
    pub fn threads(&self) -> Vec<String> {
        self.entries("task").filter_map(|thread| fs::read_to_string(thread.join("comm")).ok()).collect()
    }

    /// How many TCP sockets it has, apart from the [`PORTS`] at which it may listen.
    pub fn connections(&self) -> usize {
        self.tcp_sockets().saturating_sub(*PORTS)
    }

    pub fn tcp_sockets(&self) -> usize {
        let is_connection = |link: &PathBuf| {
            let mut protocol = [0; 32];
            let length = rustix::fs::getxattr(link, "system.sockprotoname", &mut protocol).unwrap_or(0);
            protocol[..length].starts_with(b"TCP")
        };
        self.entries("fd").filter(is_connection).count()
    }

    /// Ends it, and gives what it logged.
    pub fn log(&mut self) -> String {
        let mut log = String::new();
        let _ = self.child.kill();
        self.child.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        log
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn all_ask(actors: &mut [Actor], order: &str) -> Vec<String> {
    actors.iter_mut().for_each(|actor| actor.tell(order));
    actors.iter_mut().map(Actor::answer).collect()
}

#[track_caller]
pub fn all_do(actors: &mut [Actor], order: &str) {
    all_say(all_ask(actors, order), &["ok"]);
}

/// Each answer starts with the first of the phrases, and has the others.
#[track_caller]
pub fn all_say(answers: impl IntoIterator<Item = String>, phrases: &[&str]) {
    for answer in answers {
        let fits = answer.starts_with(phrases[0]) && phrases.iter().all(|phrase| answer.contains(phrase));
        assert!(fits, "{phrases:?} are not in: {answer}");
    }
}

/// Gives each actor its place in the list as its rank. They have yet to answer.
pub fn start_joining(actors: &mut [Actor], size: usize, id: &str) {
    actors.iter_mut().enumerate().for_each(|(rank, actor)| actor.tell(&format!("join {rank} {size} {id}")));
}

pub fn joined(mut actors: Vec<Actor>) -> Vec<Actor> {
    let (size, id) = (actors.len(), actors[0].ask("id"));
    start_joining(&mut actors, size, &id);
    all_say(actors.iter_mut().map(Actor::answer), &["ok"]);
    actors
}

fn id_text(id: UniqueId) -> String {
    id.to_bytes().map(|byte| byte.to_string()).join(",")
}

fn id_from(text: &str) -> UniqueId {
    let bytes: Vec<u8> = text.split(',').map(|byte| byte.parse().unwrap()).collect();
    UniqueId::from_bytes(&bytes.try_into().unwrap()).unwrap()
}

pub fn sum(comm: &Communicator, count: usize) -> oxccl::Result<()> {
    let mut data = vec![comm.rank() as u64; count];
    comm.all_reduce_in_place(&mut data, Op::Sum)?;
    assert_eq!(data, vec![(0..comm.size() as u64).sum::<u64>(); count]);
    Ok(())
}

/// The actor's own side.
pub fn play() {
    // SAFETY: a plain call. An actor that hangs ends, and with it the test.
    unsafe { libc::alarm(170) };
    let mut current = None;
    for order in std::io::stdin().lines().map(Result::unwrap) {
        match obey(&mut current, &Vec::from_iter(order.split(' '))) {
            Ok(answer) => println!("{answer}"),
            Err(error) => println!("{:?} {:?} {}", error.kind(), error.ranks(), error.to_string().replace('\n', "\t")),
        }
    }
}

fn obey(current: &mut Option<Communicator>, words: &[&str]) -> oxccl::Result<String> {
    let (number, started) = (|index: usize| words[index].parse::<usize>().unwrap(), Instant::now());
    let config = || Config::new().name("test");
    let comm = || current.as_ref().unwrap();
    match words[0] {
        "id" => return UniqueId::new().map(id_text),
        "growth-id" => return Ok(id_text(comm().growth_id())),
        "place" => return Ok(format!("{} of {}", comm().rank(), comm().size())),
        "join" => *current = Some(Communicator::new(&id_from(words[3]), number(1), number(2), config())?),
        "join-job" => *current = Some(Communicator::from_env_with(config())?),
        "split" => {
            *current = comm().split(Some((comm().rank() / number(1)) as u32), -(comm().rank() as i64), config())?
        }
        "shrink" => *current = Some(comm().shrink(&Vec::from_iter((1..words.len()).map(number)), config())?),
        "grow" => *current = Some(comm().grow(number(1), config())?),
        "cycles" => (0..number(1)).try_for_each(|_| sum(&comm().shrink(&[], config())?, 1))?,
        "sum" => sum(comm(), number(1))?,
        "sum-for-ever" => (0..).try_for_each(|round| sum(comm(), 1 << (round % 19)))?,
        "churn-until" => return crate::links::churn(comm(), words[1].as_ref(), number(2)),
        "time-sums" => return crate::links::time_sums(comm(), number(1)),
        "encrypt" => oxccl::set_encryption(words.get(1).map(|key| key.as_bytes()))?,
        "overhear" => return crate::encryption::overhear(|| comm().recv(&mut vec![0u8; number(2)], number(1))),
        "broadcast" => {
            let mut output = [0];
            comm().broadcast(&[comm().rank() as u64], &mut output, number(1))?;
            assert_eq!(output, [number(1) as u64]);
        }
        "send" => comm().send(&vec![7u8; number(2)], number(1))?,
        "recv" => comm().recv(&mut vec![0u8; number(2)], number(1))?,
        "await-failure" => {
            std::iter::repeat(Duration::from_millis(2)).map(std::thread::sleep).try_for_each(|()| comm().check())?
        }
        "use-up-descriptors" => {
            setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
            std::iter::from_fn(|| fs::File::open("/dev/null").ok()).for_each(std::mem::forget);
        }
        "forbid-files-to-grow" => {
            // SAFETY: ignoring a signal is always sound.
            unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
            setrlimit(Resource::Fsize, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        }
        "abort" => comm().abort(),
        "check" => comm().check()?,
        "leave" => *current = None,
        "exit" => std::process::exit(0),
        // SAFETY: the child only waits for the end of its input, which comes when the test drops the actor.
        "fork" => unsafe {
            if libc::fork() == 0 {
                libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, -1);
                libc::_exit(0);
            }
        },
        "call-in-forked-child" => return Ok(format!("{} refused", count_refusals_in_child(comm()))),
        other => panic!("{other:?} is no order"),
    }
    Ok(format!("ok after {:.1?}", started.elapsed()))
}

fn count_refusals_in_child(comm: &Communicator) -> i32 {
    let mut status = 0;
    // SAFETY: the child makes only calls that are to be refused, and ends without running its parent's exit handlers.
    unsafe {
        if libc::fork() == 0 {
            libc::alarm(20);
            let outcomes = [
                comm.all_reduce_in_place(&mut [1000u64], Op::Sum),
                comm.send(&[1u8], 1),
                comm.start([1000u64], |comm, data| comm.all_reduce_in_place(data, Op::Sum)).wait().map(drop),
                comm.synchronize(),
                comm.split(None, 0, Config::new()).map(drop),
                comm.shrink(&[], Config::new()).map(drop),
            ];
            let is_refusal =
                |error: &oxccl::Error| error.kind() == ErrorKind::InvalidUsage && error.to_string().contains("forked");
            libc::_exit(outcomes.into_iter().filter_map(Result::err).filter(is_refusal).count() as i32);
        }
        libc::wait(&mut status);
    }
    libc::WEXITSTATUS(status)
}
