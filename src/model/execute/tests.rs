use super::{Executor, Loader, Source};
use crate::Device;
use crate::model::schedule::Batcher;
use crate::model::{Checkpoint, Decoder, DecoderOptions, Request};

#[test]
fn two_models_in_one_graph_each_give_their_own_tokens() {
    let (device, options) = (&Device::cpu(), &DecoderOptions::default());
    let request = Request::new([5, 6, 7], 6);
    let mut executor = Executor::new(device, options.max_graphs).unwrap();
    let (mut batchers, mut alone) = (Vec::new(), Vec::new());
    for name in ["llama", "gguf/qwen3"] {
        let checkpoint = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
        let source = Source::from(&checkpoint);
        let share = &source.share(0, 1).unwrap();
        let loader = Loader {
            device,
            source,
            share,
            options,
            progress: &|_| Ok(()),
        };
        let limits = loader.limits(1 << 30).unwrap();
        loader.load(&mut executor, limits.clone()).unwrap();
        batchers.push(Batcher::new(limits, Vec::new()));
        let mut decoder = Decoder::new(device, source, options, |_| ()).unwrap();
        let tokens = decoder.generate([request.clone()]).unwrap();
        alone.push(Vec::from_iter(tokens.map(|it| it.unwrap().id)));
    }

    let (stream, mut together) = (executor.engine.stream().clone(), vec![Vec::new(); 2]);
    (batchers.iter_mut()).for_each(|it| _ = it.submit(request.clone()));
    for _ in 0..request.max_tokens {
        let mut parts = Vec::new();
        for (model, batcher) in executor.models.iter_mut().zip(&mut batchers) {
            let batch = batcher.next_batch().unwrap();
            model.state.describe(&stream, &batch).unwrap();
            parts.extend(model.graphs_of(&batch).into_iter().flatten());
        }
        executor.launch(parts.into()).unwrap();
        for (model, tokens) in executor.models.iter().zip(&mut together) {
            tokens.push(stream.read(&model.state.choices).unwrap().wait().unwrap()[0].token);
        }
    }

    assert_eq!(together, alone);
    let counters = executor.counters().unwrap();
    assert_eq!((counters.captures, counters.replays), (2, 6));
}
