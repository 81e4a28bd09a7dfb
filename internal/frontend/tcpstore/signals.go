package tcpstore

import (
	"bytes"
	"context"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// firstReadTimeout is how long the first polls of a key wait to learn its value.
	firstReadTimeout = time.Second
	rewatchPause     = time.Second
	// maxSignals bounds the watches of one server. Further keys are read like any other.
	maxSignals = 1 << 14
)

// isSignal reports whether a key is one that NCCL's background threads poll. The heartbeat monitor polls
// exception_dump, formerly timeout_dump. With TORCH_NCCL_PROPAGATE_ERROR, each process group's watchdog polls
// remote_error:GROUP.
func isSignal(key []byte) bool {
	name := key[bytes.LastIndexByte(key, '/')+1:]
	return string(name) == "exception_dump" || string(name) == "timeout_dump" ||
		bytes.HasPrefix(name, []byte("remote_error:"))
}

// signals answers those polls from a cache that watches keep current. A poll holds the lock of the rank's only store
// client, so if it blocked during a cluster outage, the watchdog could neither report a hung collective nor abort it.
type signals struct {
	server *Server

	mu    sync.Mutex
	byKey map[string]*signal
}

// signal is the cached value of one key.
type signal struct {
	// loaded ends when the key has first been read, or firstReadTimeout has passed.
	loaded context.Context

	mu       sync.Mutex
	value    []byte
	present  bool
	revision int64
	// unconfirmed is the latest SET through this server, while it is in flight. It is visible immediately, so this
	// server's ranks learn of each other's failures even without the cluster.
	unconfirmed *command
}

// answer replies to a poll, and to the WAIT and GET by which a rank then reads the key.
// Unlike other replies, these do not wait for the connection's earlier writes.
func (ss *signals) answer(cmd *command) (_ reply, ok bool) {
	if cmd.op != opCheck && cmd.op != opWait && cmd.op != opGet || len(cmd.keys) != 1 {
		return reply{}, false
	}
	sig := ss.find(cmd.keys[0], cmd.op == opCheck)
	if sig == nil {
		return reply{}, false
	}
	value, present := sig.current()
	if !present && cmd.op == opCheck {
		<-sig.loaded.Done()
		if _, present = sig.current(); !present {
			return replyNotReady, true
		}
	}
	if cmd.op == opGet {
		return stringsReply(value), present
	}
	return replyReady, present
}

// sending records a write that is about to be sent. The caller must call sent afterwards.
func (ss *signals) sending(cmd *command) {
	if cmd.op != opSet {
		return
	}
	if sig := ss.find(cmd.keys[0], true); sig != nil {
		sig.mu.Lock()
		defer sig.mu.Unlock()
		sig.unconfirmed = cmd
	}
}

// sent records that a write has finished. resp is nil if it failed.
func (ss *signals) sent(cmd *command, resp *pb.Response) {
	if cmd.op != opSet {
		return
	}
	if sig := ss.find(cmd.keys[0], false); sig != nil {
		if resp != nil {
			sig.record(cmd.values[0], true, resp.GetRevision())
		}
		sig.mu.Lock()
		defer sig.mu.Unlock()
		if sig.unconfirmed == cmd {
			sig.unconfirmed = nil
		}
	}
}

// deleted records a deletion without waiting for the watch, so that the client reads its own write.
func (ss *signals) deleted(key []byte, revision int64) {
	if sig := ss.find(key, false); sig != nil {
		sig.record(nil, false, revision)
	}
}

// find returns a key's signal, or nil. With start, it begins watching a key that has no signal yet.
func (ss *signals) find(key []byte, start bool) *signal {
	if !isSignal(key) {
		return nil
	}
	ss.mu.Lock()
	defer ss.mu.Unlock()
	sig := ss.byKey[string(key)]
	if sig == nil && start && len(ss.byKey) < maxSignals {
		loaded, markLoaded := context.WithTimeout(ss.server.serving, firstReadTimeout)
		sig = &signal{loaded: loaded}
		ss.byKey[string(key)] = sig
		ss.server.goroutines.Go(func() {
			defer markLoaded()
			ss.follow(key, sig, markLoaded)
		})
	}
	return sig
}

// follow keeps a signal current until the server stops.
func (ss *signals) follow(key []byte, sig *signal, markLoaded func()) {
	s := ss.server
	for logged := false; ; logged = true {
		err := ss.watch(key, sig, markLoaded)
		if !wake.After(s.serving, rewatchPause) {
			return
		}
		if !logged {
			s.Logger.Warn("the watch of a key that NCCL polls has ended; trying again", "key", string(key),
				"reason", err)
		}
	}
}

func (ss *signals) watch(key []byte, sig *signal, markLoaded func()) error {
	ctx, cancel := context.WithCancel(ss.server.serving)
	defer cancel()
	resp, err := ss.server.Store.Do(ctx, ops.Batch(ops.Get(key)))
	if err != nil {
		return err
	}
	kv := ops.Found(ops.First(resp))
	sig.record(kv.GetValue(), kv != nil, resp.GetRevision())
	markLoaded()
	changes := ss.server.Store.OpenWatch(ctx, &pb.WatchRequest{Key: key, StartRevision: resp.GetRevision() + 1})
	for {
		change, err := changes.Recv()
		if err != nil {
			return err
		}
		for _, event := range change.GetEvents() {
			sig.record(event.GetKv().GetValue(), !event.GetDeleted(), event.GetKv().GetModRevision())
		}
	}
}

// record updates the signal, unless it already has a later revision.
func (sig *signal) record(value []byte, present bool, revision int64) {
	sig.mu.Lock()
	defer sig.mu.Unlock()
	if revision >= sig.revision {
		sig.value, sig.present, sig.revision = value, present, revision
	}
}

func (sig *signal) current() (value []byte, present bool) {
	sig.mu.Lock()
	defer sig.mu.Unlock()
	if sig.unconfirmed != nil {
		return sig.unconfirmed.values[0], true
	}
	return sig.value, sig.present
}
