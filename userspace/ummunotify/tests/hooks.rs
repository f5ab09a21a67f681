//! The hooks, over the simulator.

use std::sync::{mpsc, Arc};
use ummunotify::{Error, Hooks, Simulator, SubscriberId, Support, WatchId};

#[test]
fn subscribers_hear_of_watched_ranges_during_drain_until_they_leave() {
    let (simulator, monitor) = Simulator::new().unwrap();
    let (hooks, (sender, heard)) = (Hooks::from(monitor), mpsc::channel());
    assert_eq!(hooks.support(), Support::WatchedRangesOnDrain);
    let [first, _] = ["first", "second"].map(|name| {
        let sender = sender.clone();
        hooks.subscribe(move |event| sender.send((name, event.range.clone())).unwrap()).unwrap()
    });
    let drain = || hooks.drain().map(|()| Vec::from_iter(heard.try_iter())).unwrap();

    let watch = hooks.watch(10..20).unwrap();
    simulator.unmap(15..99);
    assert!(heard.try_recv().is_err());
    assert_eq!(drain(), [("first", 15..20), ("second", 15..20)]);
    hooks.unsubscribe(first).unwrap();
    assert!(matches!(hooks.unsubscribe(first), Err(Error::UnknownCookie(_))));
    simulator.unmap(0..99);
    assert_eq!(drain(), [("second", 10..20)]);
    hooks.unwatch(watch).unwrap();
    simulator.unmap(0..99);
    assert_eq!(drain(), []);
}

#[test]
fn a_callback_may_unwatch_and_remove_subscribers() {
    let (simulator, monitor) = Simulator::new().unwrap();
    let hooks = Arc::new(Hooks::from(monitor));
    let (inner, (sender, victim)) = (Arc::downgrade(&hooks), mpsc::channel::<SubscriberId>());
    let victim = std::sync::Mutex::new(victim);
    let remover = move |event: &ummunotify::Event| {
        let hooks = inner.upgrade().unwrap();
        hooks.unwatch(WatchId(event.cookie)).unwrap();
        hooks.unsubscribe(victim.lock().unwrap().recv().unwrap()).unwrap();
    };
    hooks.subscribe(remover).unwrap();
    sender.send(hooks.subscribe(|_| panic!("it was removed")).unwrap()).unwrap();
    hooks.watch(10..20).unwrap();
    simulator.unmap(0..99);
    hooks.drain().unwrap();
    assert_eq!(simulator.watches(), 0);
}
