//! What the server does when its device misbehaves. `tests/serve` has the rest.

use std::net::TcpListener;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use clap::Parser;
use hipgraph::{Device, Launch, Program};
use serde_json::json;

use crate::args::{Args, Command};

struct Running {
    url: String,
    thread: JoinHandle<crate::Result>,
}

impl Running {
    fn start(device: &Device) -> Self {
        let args = Args::parse_from(["hipgraph", "serve", "--model", "tests/fixtures/llama"]);
        let Command::Serve(mut args) = args.command else {
            unreachable!()
        };
        args.api_key = None;
        let (listener, device) = (TcpListener::bind("127.0.0.1:0").unwrap(), device.clone());
        let access = super::Access::new(&args, &[]).unwrap();
        let running = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            thread: thread::spawn(move || {
                super::serve(&args, access, listener, device, Default::default())
            }),
        };
        running.wait_for_health(r#""ok""#);
        running
    }

    fn agent() -> ureq::Agent {
        let config = ureq::Agent::config_builder().proxy(None);
        config.http_status_as_error(false).build().into()
    }

    fn get(&self, path: &str) -> String {
        let response = Self::agent().get(format!("{}{path}", self.url)).call();
        response.unwrap().body_mut().read_to_string().unwrap()
    }

    fn wait_for_health(&self, wanted: &str) {
        let start = Instant::now();
        while !self.get("/health").contains(wanted) {
            assert!(start.elapsed() < Duration::from_secs(60));
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn complete(&self, max_tokens: usize, stream: bool) -> ureq::http::Response<ureq::Body> {
        let body = json!({"prompt": "The sea", "max_tokens": max_tokens, "ignore_eos": true, "stream": stream});
        let url = format!("{}/v1/completions", self.url);
        Self::agent().post(url).send(body.to_string()).unwrap()
    }

    fn assert_ends_for_the_loss(self) {
        self.wait_for_health(r#""failed""#);
        assert_eq!(self.complete(1, false).status(), 503);
        let error = self.thread.join().unwrap().unwrap_err();
        assert!(error.to_string().contains("the device is lost"), "{error}");
    }
}

fn lose(device: &Device) {
    // Unlike `panic!`, this spends no time on a backtrace.
    let program = Program::new("").cpu("fault", |_| std::panic::resume_unwind(Box::new("a fault")));
    let kernel = device.compile(program).unwrap().kernel("fault").unwrap();
    let stream = device.stream().unwrap();
    // SAFETY: the kernel takes no arguments and touches no memory.
    unsafe { stream.launch(&kernel, Launch::new(1, 1), &[]) }.unwrap();
    stream.synchronize().unwrap_err();
}

#[test]
fn a_device_lost_during_a_reply_fails_it_and_the_health_check_and_ends_the_server() {
    let device = Device::cpu();
    let running = Running::start(&device);
    let mut reply = running.complete(1000, true);

    lose(&device);

    let events = reply.body_mut().read_to_string().unwrap();
    let last = events.trim_end().lines().last().unwrap();
    assert!(
        last.contains(r#""error""#) && last.contains("the device is lost"),
        "{last}"
    );
    running.assert_ends_for_the_loss();
}

#[test]
fn a_device_lost_while_idle_is_noticed_with_no_request() {
    let device = Device::cpu();
    let running = Running::start(&device);

    lose(&device);

    running.assert_ends_for_the_loss();
}

#[test]
fn a_failed_step_is_a_500_and_the_server_goes_on() {
    let device = Device::cpu();
    let running = Running::start(&device);

    device.faults().unwrap().fail_next("exec_launch");

    assert_eq!(running.complete(4, false).status(), 500);
    assert_eq!(running.complete(4, false).status(), 200);
    let metrics = running.get("/metrics");
    assert!(
        metrics.contains("hipgraph_requests_total{outcome=\"failed\"} 1\n"),
        "{metrics}"
    );
}

#[test]
fn steps_whose_capture_failed_are_counted_by_reason() {
    let device = Device::cpu();
    device.faults().unwrap().fail_next("graph_instantiate");
    let running = Running::start(&device);

    assert_eq!(running.complete(4, false).status(), 200);

    let metrics = running.get("/metrics");
    assert!(
        metrics.contains("hipgraph_eager_steps_total{reason=\"CaptureFailed\"} 1\n"),
        "{metrics}"
    );
}
