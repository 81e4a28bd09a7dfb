// Package tcpstore serves PyTorch's TCPStore protocol, as torch 2.3 and later
// speak it, from one namespace of a backend.
//
// PyTorch's client never reconnects and cannot receive an error. So a call blocks while the cluster is unavailable, and
// a call that can never succeed closes its connection and logs the reason.
package tcpstore

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/util/memlimit"
)

const (
	acceptPause = 20 * time.Millisecond
	// spareFiles file descriptors are left for the rest of the process. Without them it could not connect to another
	// member, and the existing clients would block forever.
	spareFiles = 64
)

// Config says what a Server serves.
type Config struct {
	// Store must already be confined to the namespace, and should hold calls while the cluster is unavailable.
	Store backend.Backend
	// Logger and Meter are optional. Meter records the writes.
	Logger hclog.Logger
	Meter  *metering.Meter
	// Waiter is the name shown for the waits of local clients. A remote client's waits show its address.
	Waiter string
	// Gate, if set, must admit every client on another host.
	Gate Gate
	// Memory, if set, holds back large values while it is short.
	Memory *memlimit.Limit
}

// Server serves one listener.
type Server struct {
	Config
	listener net.Listener
	barriers barriers
	arrivals arrivals
	claims   *claims
	signals  signals

	// Shutdown cancels serving immediately, and cancels writing when Shutdown's own context ends.
	serving, writing         context.Context
	stopServing, stopWriting context.CancelFunc
	goroutines               sync.WaitGroup
	unfinishedWrites         atomic.Int64

	mu    sync.Mutex
	conns map[*conn]struct{}
}

// Serve takes over l and serves it in the background until Shutdown.
func Serve(l net.Listener, cfg Config) *Server {
	if cfg.Logger == nil {
		cfg.Logger = hclog.NewNullLogger()
	}
	s := &Server{Config: cfg, listener: l, conns: map[*conn]struct{}{}}
	s.barriers = barriers{server: s, watches: map[string][]*countWatch{}}
	s.claims = newClaims(s)
	s.signals = signals{server: s, byKey: map[string]*signal{}}
	s.serving, s.stopServing = context.WithCancel(context.Background())
	s.writing, s.stopWriting = context.WithCancel(context.Background())
	s.goroutines.Go(s.accept)
	return s
}

// Shutdown stops accepting, closes the connections, and finishes the writes that clients have sent, including those not
// yet read from their sockets. If ctx ends first, the error says how many may be lost. Close the store only afterwards.
func (s *Server) Shutdown(ctx context.Context) error {
	s.stopServing()
	_ = s.listener.Close()
	s.eachConn((*conn).setDrainDeadline)

	abandoned := make(chan int64, 1)
	keep := context.AfterFunc(ctx, func() {
		abandoned <- s.unfinishedWrites.Load()
		s.stopWriting()
		s.eachConn((*conn).close)
	})
	s.goroutines.Wait()
	s.stopWriting()
	if !keep() {
		if n := <-abandoned; n > 0 {
			return fmt.Errorf(
				"the cluster had yet to confirm %d of the TCPStore clients' writes, which may be lost: %w",
				n, ctx.Err())
		}
	}
	return nil
}

// Counts returns how many clients are connected, and how many of their writes are unconfirmed.
func (s *Server) Counts() (connections, writes int64) {
	return int64(s.connCount()), s.unfinishedWrites.Load()
}

func (s *Server) stopping() bool { return s.serving.Err() != nil }

func (s *Server) eachConn(do func(*conn)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.conns {
		do(c)
	}
}

func (s *Server) connCount() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return uint64(len(s.conns))
}

// accept retries after every error until the listener closes. Meanwhile new clients wait in the kernel's backlog.
func (s *Server) accept() {
	var files syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // fails only for an unknown resource
	maxConns := files.Cur - min(spareFiles, files.Cur/2)

	log := rate.Sometimes{Interval: metering.LogPeriod}
	for {
		var err error = syscall.EMFILE
		if s.connCount() < maxConns {
			err = s.acceptOne()
		}
		switch {
		case s.stopping() || errors.Is(err, net.ErrClosed):
			return
		case err == nil:
			continue
		case errors.Is(err, syscall.EMFILE):
			log.Do(func() {
				s.Logger.Error("out of file descriptors, so new TCPStore clients must wait: raise the open-file limit "+
					"(ulimit -n, or LimitNOFILE under systemd)", "limit", files.Cur, "clients", s.connCount())
			})
		default:
			log.Do(func() { s.Logger.Error("cannot accept TCPStore clients; still trying", "error", err) })
		}
		time.Sleep(acceptPause)
	}
}

func (s *Server) acceptOne() error {
	socket, err := s.listener.Accept()
	if err != nil {
		return err
	}
	c := newConn(s, socket)
	s.mu.Lock()
	s.conns[c] = struct{}{}
	s.mu.Unlock()
	s.goroutines.Go(func() {
		c.serve()
		s.mu.Lock()
		delete(s.conns, c)
		s.mu.Unlock()
	})
	return nil
}
