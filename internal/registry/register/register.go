// Package register is `muster register`: it runs a command, and keeps a key in
// the store for as long as that command is alive and healthy.
package register

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/interrupt"
)

const (
	// withdrawTimeout is how long an unreachable cluster may delay an exit. The key then expires with its lease.
	withdrawTimeout = 5 * time.Second
	// headStart is how long the command's stop signal is delayed so that the key is removed first.
	headStart = time.Second
	// flushTimeout is how long a stalled reader of the output may delay an exit.
	flushTimeout = 5 * time.Second
)

// Config describes a command and its key.
type Config struct {
	Client     *client.Client
	Key, Value string
	TTL        time.Duration
	// Health is nil if the command need only be running.
	Health *Health

	Process ranks.Spec
	// Signals are passed on. SIGINT, SIGTERM and SIGQUIT also withdraw the key,
	// and the command is killed at a second Ctrl-C or after ShutdownGrace.
	Signals       <-chan os.Signal
	ShutdownGrace time.Duration
	// Notify tells the user something. It must not block.
	Notify func(format string, args ...any)
}

// Unique adds a random last segment to key, like those of AReaL's add_subentry.
func Unique(key string) string {
	var id [4]byte
	_, _ = rand.Read(id[:]) // it cannot fail
	return strings.TrimRight(key, "/") + "/" + hex.EncodeToString(id[:])
}

// ipAsHost finds {ip} where an IPv6 address needs brackets: in a URL, or before a port.
var ipAsHost = regexp.MustCompile(`(//)\{ip\}|\{ip\}(:\d)`)

// ExpandIP replaces each {ip} in value.
func ExpandIP(value string, ip netip.Addr) string {
	if ip = ip.Unmap(); ip.Is6() {
		value = ipAsHost.ReplaceAllString(value, "${1}[{ip}]${2}")
	}
	return strings.ReplaceAll(value, "{ip}", ip.String())
}

// Run returns the command's exit status, once nothing is left of its processes.
// The end of ctx counts as SIGTERM.
func Run(ctx context.Context, cfg Config) (status int) {
	command := ranks.Start(cfg.Process)
	key := keep(context.WithoutCancel(ctx), cfg)
	stop := await(ctx, command, cfg.Signals)

	failed := false
	if stop == 0 && !command.Succeeded() {
		failure := command.Failures()[0]
		// A scheduler signals every process of a job, and the command may get the signal first.
		failed = failure.Status != 128+int(syscall.SIGTERM) && failure.Status != 128+int(syscall.SIGINT)
		cfg.Notify("%s %s", cfg.Process.Command[0], failure.What)
	}
	withdrawn := make(chan struct{})
	go func() {
		defer close(withdrawn)
		key.withdraw(context.WithoutCancel(ctx), failed)
	}()
	if stop == 0 {
		stop = syscall.SIGTERM // for what the command left behind
	} else {
		// So that nobody is sent to a server that is shutting down.
		select {
		case <-withdrawn:
		case <-time.After(headStart):
		}
	}
	shutDown(context.WithoutCancel(ctx), command, stop, cfg)
	<-withdrawn
	flushing, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
	defer cancel()
	command.Flush(flushing)

	if command.Succeeded() {
		return 0
	}
	if failures := command.Failures(); len(failures) > 0 {
		return failures[0].Status
	}
	return 128 + int(syscall.SIGKILL) // it has been sent that, and cannot act on it
}

// await passes signals on. It returns the first that means stop, or zero when the command exits.
func await(ctx context.Context, command *ranks.Group, signals <-chan os.Signal) syscall.Signal {
	for {
		select {
		case <-command.Done():
			return 0
		case <-ctx.Done():
			return syscall.SIGTERM
		case received := <-signals:
			sig, _ := received.(syscall.Signal)
			if meansStop(sig) {
				return sig
			}
			command.Signal(sig)
		}
	}
}

// meansStop leaves out SIGHUP, which many servers take to mean "reload".
func meansStop(sig os.Signal) bool {
	return sig == syscall.SIGINT || sig == syscall.SIGTERM || sig == syscall.SIGQUIT
}

func shutDown(ctx context.Context, command *ranks.Group, sig syscall.Signal, cfg Config) {
	grace, endGrace := awake.WithTimeout(ctx, cfg.ShutdownGrace)
	var listening sync.WaitGroup
	listening.Go(func() {
		var ctrlC interrupt.CtrlC
		ctrlC.Again(sig)
		for {
			select {
			case <-grace.Done():
				return
			case received := <-cfg.Signals:
				if sig, _ := received.(syscall.Signal); ctrlC.Again(sig) {
					endGrace()
				} else if !meansStop(sig) {
					command.Signal(sig)
				}
			}
		}
	})
	command.Interrupt(sig)
	if err := command.Stop(grace); err != nil {
		cfg.Notify("%v", err)
	}
	endGrace()
	listening.Wait()
}
