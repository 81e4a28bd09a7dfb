package remote

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	endpoints "github.com/aws/smithy-go/endpoints"
	smithyhttp "github.com/aws/smithy-go/transport/http"
)

// A request to a busy server is retried for up to about half a minute, since one failed part fails the whole file.
const (
	tries      = 8
	firstPause = 250 * time.Millisecond
	maxPause   = 10 * time.Second
)

// pause returns the back-off after a try. Tries are counted from 1.
func pause(try int) time.Duration {
	longest := min(firstPause<<max(try-1, 0), maxPause)
	return longest/2 + rand.N(longest/2)
}

// unreachable reports a dial error. Those are not retried here, so that an outage is reported quickly. The caller
// retries the whole copy.
func unreachable(err error) bool {
	network, ok := errors.AsType[*net.OpError](err)
	return ok && network.Op == "dial"
}

func busy(status int) bool {
	switch status {
	case http.StatusRequestTimeout, http.StatusTooManyRequests, http.StatusInternalServerError,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	return false
}

// bucketRegion sends requests to the region that S3 has reported for the bucket.
type bucketRegion struct {
	s3.EndpointResolverV2
	learned atomic.Pointer[string]
}

func (b *bucketRegion) ResolveEndpoint(ctx context.Context, params s3.EndpointParameters) (endpoints.Endpoint, error) {
	if region := b.learned.Load(); region != nil {
		params.Region = region
	}
	return b.EndpointResolverV2.ResolveEndpoint(ctx, params)
}

// learn records the region named in an error response, and reports whether the request was signed for a different one.
func (b *bucketRegion) learn(refused *smithyhttp.Response) bool {
	region := refused.Header.Get("X-Amz-Bucket-Region")
	if region == "" || refused.Request == nil ||
		strings.Contains(refused.Request.Header.Get("Authorization"), "/"+region+"/") {
		return false
	}
	b.learned.Store(&region)
	return true
}

// retryS3 makes a client follow its bucket's region, and retry when the server is busy.
func retryS3(o *s3.Options) {
	region := &bucketRegion{EndpointResolverV2: s3.NewDefaultEndpointResolverV2()}
	first := retry.IsErrorRetryableFunc(func(err error) aws.Ternary {
		if unreachable(err) {
			return aws.FalseTernary
		}
		refused, ok := errors.AsType[*smithyhttp.ResponseError](err)
		if ok && (region.learn(refused.Response) || busy(refused.HTTPStatusCode())) {
			return aws.TrueTernary
		}
		return aws.UnknownTernary
	})
	o.EndpointResolverV2, o.RetryMaxAttempts = region, 0
	o.Retryer = retry.NewStandard(func(r *retry.StandardOptions) {
		r.MaxAttempts, r.RateLimiter = tries, ratelimit.None
		r.Backoff = retry.BackoffDelayerFunc(func(try int, _ error) (time.Duration, error) { return pause(try), nil })
		r.Retryables = append([]retry.IsErrorRetryable{first}, r.Retryables...)
	})
}
