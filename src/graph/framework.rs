//! Records a framework's step, which can only be done by running it inside the driver's capture.

use std::any::Any;
use std::sync::Arc;

use super::capture::{OpenCapture, stuck_or};
use super::exec::DriverGraph;
use crate::backend::status;
use crate::memory::Retiring;
use crate::queue::Queue;
use crate::record::{Recording, Scope, Watches};
use crate::stream::OpenStep;
use crate::sync::{Held, Rank, UserValue};
use crate::{Error, Result};

/// What a framework's step returned.
pub(crate) type Outputs = Arc<dyn Any + Send + Sync>;

/// What a graph of a framework's step has besides its operations.
pub(crate) struct Framework {
    pub(super) watches: Watches,
    /// It is never launched. Libraries tie what their nodes need to its life.
    _source: Retiring<DriverGraph>,
    outputs: Retiring<UserValue<Outputs>>,
}

impl Framework {
    /// Calls `step` while the driver captures the engine's own stream, and reads the graph.
    pub fn record(
        queue: &Arc<Queue>,
        step: &mut dyn FnMut() -> Result<Outputs>,
    ) -> Result<(Recording, Box<Self>)> {
        let (open, driver, timeline) = (OpenStep::open(queue)?, queue.driver(), &queue.timeline);
        // Inside the capture, the pool cannot learn that memory has gone idle.
        queue.context().collect();
        timeline.expect_captures();
        let scope = Scope::new(queue);
        let (shortage, mut outputs) = (scope.shortage.clone(), None);
        let mut step =
            || driver.with_current(&mut || step().map(|it| outputs = Some(UserValue::new(it))));
        let (recorded, graph) = {
            let _no_events = timeline.hold_events();
            let _order = Held::in_order(Rank::CaptureGate);
            let _no_polls = driver.capture_gate().map(|gate| gate.write());
            let capture = OpenCapture::begin(driver, timeline.raw)?;
            (open.record_framework(scope, &mut step), capture.end())
        };
        let graph = graph.map_err(|error| stuck_or(queue, explain(error)))?;
        // The step reports that in words of its own.
        if let Some(bytes) = shortage.get() {
            return Err(queue.context().out_of_memory(*bytes));
        }
        let (recording, scope) = recorded?;
        let nodes = driver.graph_read(graph.raw, &scope.markers)?;
        let (recording, watches) = recording.adopt(queue, &scope, nodes)?;
        let framework = Self {
            watches,
            _source: queue.retiring(graph),
            outputs: queue.retiring(outputs.expect("a step that was recorded has returned")),
        };
        Ok((recording, Box::new(framework)))
    }

    pub fn outputs(&self) -> &Outputs {
        &self.outputs
    }
}

/// Says what a step can have done to make the driver end its capture with `error`.
fn explain(error: Error) -> Error {
    let (cause, cure) = if error.is_status(status::CAPTURE_INVALIDATED) {
        (
            "it read from the device, waited for it, or made another call that no capture allows",
            "read and wait after the replay, turn the framework's event tracking off, and run the \
             step once eagerly first so that its libraries are set up",
        )
    } else if error.is_status(status::CAPTURE_UNJOINED) {
        (
            "it branched to another stream and did not join it again",
            "make the step's stream wait for that one before the step ends",
        )
    } else {
        return error;
    };
    let cause = cause.into();
    Error::Uncapturable { cause, cure }
}
