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
	s := &server{open: sync.OnceValues(func() (Store, error) { return hello.open(remote) })}
	routes := http.NewServeMux()
	s.route(routes, "put", func(store Store, key string, _ io.Writer, r *http.Request) error {
		size, _ := strconv.ParseInt(r.URL.Query().Get("size"), 10, 64)
		var permissions Permissions
		if err := json.Unmarshal([]byte(r.URL.Query().Get("permissions")), &permissions); err != nil {
			return err
		}
		return store.Put(WithPermissions(r.Context(), permissions), key, size, r.Body)
	})
	s.route(routes, "get", func(store Store, key string, w io.Writer, r *http.Request) error {
		return store.Get(r.Context(), key, w)
	})
	s.route(routes, "list", func(store Store, key string, w io.Writer, r *http.Request) error {
		found, err := store.List(r.Context(), key)
		if err != nil {
			return err
		}
		return json.NewEncoder(w).Encode(found)
	})
	// Serve returns at the second Accept, and leaves the connection running.
	_ = (&http.Server{Handler: routes, Protocols: onlyHTTP2()}).Serve(oneconn.Listener(conn))
	_, _ = io.Copy(io.Discard, os.Stdin)
	s.calls.Lock()
	return nil
}

func (g greeting) open(remote Opener) (Store, error) {
	if g.Protocol != helperProtocol {
		return nil, fmt.Errorf("%s speaks protocol %d, and muster %d; install both from one release", helperName,
			helperProtocol, g.Protocol)
	}
	return remote(context.Background(), g.Config)
}

type server struct {
	open func() (Store, error)
	// calls is held for reading by each call, so that the process ends after their cleaning up.
	calls sync.RWMutex
}

func (s *server) route(routes *http.ServeMux, verb string,
	call func(_ Store, key string, _ io.Writer, _ *http.Request) error) {
	routes.HandleFunc("/"+verb, func(w http.ResponseWriter, r *http.Request) {
		s.calls.RLock()
		defer s.calls.RUnlock()
		w.Header().Set("Trailer", errorTrailer)
		store, err := s.open()
		if err == nil {
			err = call(store, r.URL.Query().Get("key"), w, r)
		}
		if err != nil {
			w.WriteHeader(http.StatusOK) // unless the body has begun
			w.Header().Set(errorTrailer, url.QueryEscape(err.Error()))
		}
	})
}
