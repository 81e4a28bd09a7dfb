// Package remote implements the storage types that are reached over a network. Only muster-sync may import it, since it
// links the clouds' SDKs.
package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"gocloud.dev/blob"

	"github.com/muster/muster/internal/jobs/storage"
)

const (
	// An upload buffers about partsAtOnce+1 parts. S3 allows 10,000 parts, so large files use larger ones.
	minPartBytes = 8 << 20
	maxParts     = 9000
	partsAtOnce  = 2
	// Together these fit in muster-sync's grace period.
	inFlightTime = 2 * time.Second
	cleanUpTime  = 3 * time.Second
)

// Open is an storage.Opener.
func Open(ctx context.Context, cfg storage.Config) (storage.Store, error) {
	var opened *blob.Bucket
	var err error
	switch cfg.Block.GetType() {
	case "s3":
		opened, err = openS3(ctx, cfg)
	case "gcs":
		opened, err = openGCS(ctx, cfg)
	case "azure":
		opened, err = openAzure(ctx, cfg)
	case "hdfs":
		return openHDFS(cfg), nil
	default:
		err = fmt.Errorf("this muster-sync does not know the type %q", cfg.Block.GetType())
	}
	if err != nil {
		return nil, err
	}
	return bucket{opened, cfg.Prefix()}, nil
}

// cleanUpContext returns a context for cleaning up after a failed upload, even if ctx has ended.
func cleanUpContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), cleanUpTime)
}

// inFlightContext lets a request that starts before ctx ends continue for inFlightTime afterwards.
func inFlightContext(ctx context.Context) (context.Context, context.CancelFunc) {
	if ctx.Err() != nil {
		return ctx, func() {}
	}
	request, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(inFlightTime, cancel) })
	return request, func() {
		stop()
		cancel()
	}
}

// bucket is an object store, where an upload that is not completed leaves no object.
type bucket struct {
	*blob.Bucket
	prefix string
}

func (b bucket) Put(ctx context.Context, key string, size int64, from io.Reader) error {
	ctx, abandon := context.WithCancel(ctx)
	defer abandon()
	w, err := b.NewWriter(ctx, path.Join(b.prefix, key), &blob.WriterOptions{
		ContentType: "application/octet-stream", BufferSize: int(max(minPartBytes, size/maxParts)),
		MaxConcurrency: partsAtOnce,
	})
	if err != nil {
		return shortError(err)
	}
	// Do not pass the reader to the SDKs, since some treat io.ErrUnexpectedEOF as the end of the file.
	if _, err = io.Copy(struct{ io.Writer }{w}, from); err != nil {
		abandon()
	}
	return shortError(cmp.Or(err, w.Close()))
}

func (b bucket) Get(ctx context.Context, key string, to io.Writer) error {
	return shortError(b.Download(ctx, path.Join(b.prefix, key), to, nil))
}

func (b bucket) List(ctx context.Context, folder string) (found []storage.Object, _ error) {
	prefix := strings.TrimPrefix(path.Join(b.prefix, folder)+"/", "/")
	for objects := b.Bucket.List(&blob.ListOptions{Prefix: prefix}); len(found) <= storage.MaxFiles; {
		object, err := objects.Next(ctx)
		if errors.Is(err, io.EOF) {
			return found, nil
		} else if err != nil {
			return nil, shortError(err)
		}
		found = append(found, storage.Object{
			Name: strings.TrimPrefix(object.Key, prefix), Size: object.Size, Stored: object.ModTime,
		})
	}
	return nil, storage.ErrTooMany
}
