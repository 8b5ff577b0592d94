use hipgraph::{Fork, Stream};

fn past_its_stream(stream: Stream, fork: fn(&Stream) -> Fork<'_>) {
    let side = fork(&stream);
    drop(stream);
    drop(side);
}

fn past_its_join(side: Fork<'_>) {
    let _ = side.join();
    drop(side);
}

fn main() {}
