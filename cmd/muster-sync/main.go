// Command muster-sync copies folders to and from a checkpoint_storage. muster runs
// it for every type but shared_fs, and it needs no cluster.
package main

import (
	"context"
	"os"

	"github.com/muster/muster/internal/jobs/outputs/synccli"
	"github.com/muster/muster/internal/jobs/storage/remote"
	"github.com/muster/muster/internal/util/interrupt"
)

func main() {
	ctx, _ := interrupt.Context(context.Background())
	os.Exit(synccli.Main(ctx, remote.Open, os.Args[1:], os.Stdout, os.Stderr))
}
