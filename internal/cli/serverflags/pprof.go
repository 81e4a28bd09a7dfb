package serverflags

import (
	"context"
	"net/http"
	"net/http/pprof"
	"runtime"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/frontend/clientport"
)

const (
	// One in mutexSampling contended locks is recorded, and about one wait for each blockSampling spent blocked.
	mutexSampling = 100
	blockSampling = time.Millisecond

	pprofReadTimeout = 10 * time.Second
)

// PprofAddress is where Go's profiles are served, if anywhere. They have a socket
// of their own, because whoever can ask for them sees the stacks and can slow the process.
type PprofAddress struct {
	address string
	flags   *pflag.FlagSet
}

// AddPprof adds --listen-pprof.
func AddPprof(cmd *cobra.Command) *PprofAddress {
	a := &PprofAddress{flags: cmd.Flags()}
	cmd.Flags().StringVar(&a.address, "listen-pprof", "",
		"serve Go's profiles under /debug/pprof/ at this `host:port`, to anyone who can reach it")
	return a
}

// hosts has the names that the command's other flags give this machine.
func (a *PprofAddress) hosts() clientport.Hosts {
	names := []string{a.address}
	for _, name := range []string{hostWhitelistFlag, "advertise-client-urls"} {
		if flag := a.flags.Lookup(name); flag != nil {
			names = append(names, SplitList(flag.Value.String())...)
		}
	}
	return clientport.Hosts{Names: names}
}

// Serve serves in the background until stop is called.
func (a *PprofAddress) Serve(ctx context.Context, log hclog.Logger) (stop func(), err error) {
	if a.address == "" {
		return func() {}, nil
	}
	listeners, err := clientport.Listen(ctx, "profilers", a.address)
	if err != nil {
		return nil, err
	}
	runtime.SetMutexProfileFraction(mutexSampling)
	runtime.SetBlockProfileRate(int(blockSampling))
	routes := http.NewServeMux()
	routes.HandleFunc("/debug/pprof/", pprof.Index)
	routes.HandleFunc("/debug/pprof/profile", pprof.Profile)
	routes.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
	routes.HandleFunc("/debug/pprof/trace", pprof.Trace)
	server := &http.Server{
		Handler: a.hosts().Guard(routes), ReadHeaderTimeout: pprofReadTimeout, IdleTimeout: time.Minute,
	}
	go func() { _ = server.Serve(listeners[0]) }() // it ends with stop
	address := listeners[0].Addr().String()
	log.Info("serving profiles", "url", "http://"+address+"/debug/pprof/")
	if isRemote(address) {
		log.Warn("--listen-pprof is not on loopback, and asks nobody for credentials", "address", address)
	}
	return func() { _ = server.Close() }, nil
}
