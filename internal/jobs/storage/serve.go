package storage

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"

	"github.com/muster/muster/internal/util/machine"
	"github.com/muster/muster/internal/util/oneconn"
)

// Serve is the helper's side of Open. It takes over the process.
func Serve(remote Opener) error {
	if err := machine.HideFromJobs(); err != nil {
		return err
	}
	conn, err := net.FileConn(os.NewFile(3, "socket"))
	if err != nil {
		return fmt.Errorf("only muster runs %q: %w", ServeCommand, err)
	}
	var hello greeting
	if err := json.NewDecoder(os.Stdin).Decode(&hello); err != nil {
		return err
	}
	for _, setting := range hello.Environ {
		name, value, _ := strings.Cut(setting, "=")
		_ = os.Setenv(name, value) // a malformed one is of no use to anyone
	}
	open := sync.OnceValues(func() (Store, error) { return hello.open(remote) })
	var calls sync.RWMutex // held for reading by each call, so that the process ends after their cleaning up
	handle := func(w http.ResponseWriter, r *http.Request) {
		calls.RLock()
		defer calls.RUnlock()
		w.Header().Set("Trailer", errorTrailer)
		store, err := open()
		if err == nil {
			err = serveCall(store, w, r)
		}
		if err != nil {
			w.WriteHeader(http.StatusOK) // unless the body has begun
			w.Header().Set(errorTrailer, url.QueryEscape(err.Error()))
		}
	}
	// Serve returns at the second Accept, and leaves the connection running.
	_ = (&http.Server{Handler: http.HandlerFunc(handle), Protocols: onlyHTTP2()}).Serve(oneconn.Listener(conn))
	_, _ = io.Copy(io.Discard, os.Stdin)
	calls.Lock()
	return nil
}

func (g greeting) open(remote Opener) (Store, error) {
	if g.Protocol != helperProtocol {
		return nil, fmt.Errorf("%s speaks protocol %d, and muster %d; install both from one release", helperName,
			helperProtocol, g.Protocol)
	}
	return remote(context.Background(), g.Config)
}

func serveCall(store Store, w io.Writer, r *http.Request) error {
	switch query := r.URL.Query(); r.URL.Path {
	case "/put":
		size, _ := strconv.ParseInt(query.Get("size"), 10, 64)
		var permissions Permissions
		if err := json.Unmarshal([]byte(query.Get("permissions")), &permissions); err != nil {
			return err
		}
		return store.Put(WithPermissions(r.Context(), permissions), query.Get("key"), size, r.Body)
	case "/get":
		return store.Get(r.Context(), query.Get("key"), w)
	default: // the greeting has ruled out other calls
		found, err := store.List(r.Context(), query.Get("key"))
		if err != nil {
			return err
		}
		return json.NewEncoder(w).Encode(found)
	}
}
