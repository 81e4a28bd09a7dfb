// Command muster-sync copies folders to and from a checkpoint_storage. muster runs
// it for every type but shared_fs, and it needs no cluster.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/muster/muster/internal/storage/remote"
	"github.com/muster/muster/internal/storage/synccli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // so that a second signal ends the process
	os.Exit(synccli.Main(ctx, remote.Open, os.Args[1:], os.Stdout, os.Stderr))
}
